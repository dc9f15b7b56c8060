package console

import (
	"cmp"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/sdk/page"
)

// maxChoices bounds the tags, and the nodes, that get a box to tick. The rest can be typed.
const maxChoices = 24

// choice is a box to tick, or an option.
type choice struct{ Value, Label string }

var expiryChoices = []choice{
	{"", "When I revoke it"}, {"1h", "In an hour"}, {"24h", "In a day"}, {"168h", "In 7 days"}, {"720h", "In 30 days"},
	{"2160h", "In 90 days"},
}

// The values of the field "level".
const (
	levelFull    = "full"
	levelApprove = "approve"
	levelRead    = "read"
)

// scopeForm is the state of the part "scope". It is both shown and granted, so the two cannot differ.
type scopeForm struct {
	Level, MoreNodes, Tools, Rates, Life string
	SomeNodes, Compact                   bool
	// Only the form of a reach has these two. AlsoApprove goes with levelRead, which leaves a member's own nodes alone.
	NoNodes, AlsoApprove bool
	Nodes, Permissions   []string
}

// readScopeForm takes the narrower reading where the fields contradict each other.
func readScopeForm(fields url.Values) scopeForm {
	form := scopeForm{
		Level: fields.Get("level"), Tools: fields.Get("tools"), Rates: fields.Get("rates"), Life: fields.Get("life"),
		Nodes: fields["node"], MoreNodes: strings.TrimSpace(fields.Get("more_nodes")),
		Permissions: without(fields["permission"], []string{""}), Compact: fields.Get("list") == authz.CompactList,
	}
	if form.Level != levelFull && form.Level != levelApprove {
		form.Level = levelRead
	}
	form.SomeNodes = fields.Get("reach") != "all" || len(form.Nodes) > 0 || form.MoreNodes != ""
	form.NoNodes = fields.Get("reach") == "none"
	form.AlsoApprove = form.Level == levelRead && fields.Has("approve")
	return form
}

// scopeFormOf returns the form that shows spec.
func scopeFormOf(spec authz.ScopeSpec) scopeForm {
	form := scopeForm{
		Level: levelFull, Tools: strings.Join(spec.Tools, ", "), Compact: spec.List == authz.CompactList,
		SomeNodes: len(spec.Nodes) > 0, Nodes: spec.Nodes, Permissions: spec.Permissions,
		Rates: strings.Join(spec.Rates, ", "),
	}
	if spec.ReadOnly {
		form.Level = levelRead
	} else if spec.Approve {
		form.Level = levelApprove
	}
	return form
}

// reachFormOf returns the form that shows a member's reach.
func reachFormOf(reach authz.Reach) scopeForm {
	form := scopeFormOf(reach.ScopeSpec)
	form.NoNodes, form.AlsoApprove = !reach.AllNodes && !form.SomeNodes, reach.ReadOnly && reach.Approve
	return form
}

// Has reports whether a node, a tag or a permission is chosen.
func (f scopeForm) Has(value string) bool {
	return slices.Contains(f.Nodes, value) || slices.Contains(f.Permissions, value)
}

// spec returns what is chosen, with its nodes as they were typed.
func (f scopeForm) spec() (authz.ScopeSpec, error) {
	spec := authz.ScopeSpec{
		Nodes: slices.Concat(f.Nodes, splitList(f.MoreNodes, ",")), Tools: splitList(f.Tools, ", \t\r\n"),
		ReadOnly: f.Level == levelRead, Approve: f.Level == levelApprove || f.AlsoApprove,
		Permissions: f.Permissions, Rates: splitList(f.Rates, ", \t"),
	}
	if f.Compact {
		spec.List = authz.CompactList
	}
	if f.SomeNodes && len(spec.Nodes) == 0 {
		return spec, page.At("reach",
			fault.New(fault.InvalidArgument, "Tick at least one machine or tag, or choose all machines."))
	}
	return spec, nil
}

// atScopeField puts an error about the nodes under the whole choice of them.
func atScopeField(err error) error {
	if page.FieldOf(err) == "nodes" {
		return page.At("reach", err)
	}
	return err
}

func (f scopeForm) expires() time.Time {
	if f.Life == "" {
		return time.Time{}
	}
	period, _ := time.ParseDuration(f.Life) // a damaged one ends at once
	return time.Now().Add(period).Truncate(time.Second)
}

// credentialChoices is scopeChoices for a token or a grant.
func (r *request) credentialChoices(form scopeForm, holder authn.Holder) map[string]any {
	data := r.scopeChoices(form, r.admin.CredentialChoices(holder))
	if u, _ := r.admin.FindUser(holder.UserID); u.Role.HasReach() {
		data["Bounded"] = "their"
		if u.ID == r.Me().ID {
			data["Bounded"] = "your"
		}
	}
	return data
}

// scopeChoices is the data of the part "scope". Whatever the form has chosen is among the choices.
func (r *request) scopeChoices(form scopeForm, choices admin.Choices) map[string]any {
	if r.PostForm.Has("level") { // a refused form is shown as it was sent
		form = readScopeForm(r.PostForm)
		form.SomeNodes = form.SomeNodes && !form.NoNodes
	}
	nodes, more := nodeChoices(choices.Nodes)
	for _, selector := range form.Nodes {
		if !slices.ContainsFunc(nodes, func(node choice) bool { return node.Value == selector }) {
			nodes = append(nodes, choice{selector, r.selectorName(selector)})
		}
	}
	offered := choices.Permissions
	var shown []string
	var hasPrivate bool
	for _, plugin := range choices.Plugins {
		hasPrivate = hasPrivate || plugin.PerUser
		if !plugin.SomeTools {
			shown = append(shown, plugin.Name+"."+authz.ReadPermission, plugin.Name+"."+authz.WritePermission)
		}
	}
	for _, name := range without(form.Permissions, shown) {
		if !slices.ContainsFunc(offered, func(p pluginhost.Permission) bool { return p.Name == name }) {
			offered = append(offered, pluginhost.Permission{Name: name, Description: "Opens nothing at present."})
		}
	}
	return map[string]any{
		"Form": form, "Expiries": expiryChoices, "Nodes": nodes, "MoreNodes": more || form.MoreNodes != "",
		"Plugins": choices.Plugins, "Permissions": offered, "HasPrivate": hasPrivate && r.SeveralUsers(),
	}
}

func (r *request) selectorName(selector string) string {
	if strings.HasPrefix(selector, authz.TagPrefix) {
		return selector
	}
	if node, err := r.admin.FindNode(selector); err == nil {
		return node.Record().Name
	}
	if r.Inspects() {
		return "a removed node"
	}
	return "a node that is out of reach"
}

func (r *request) selectorNames(selectors []string) string {
	var names []string
	for _, selector := range selectors {
		names = append(names, r.selectorName(selector))
	}
	return strings.Join(names, ", ")
}

func nodeChoices(nodes []admin.Node) (choices []choice, more bool) {
	tags := map[string]bool{}
	for i, node := range nodes {
		record := node.Record()
		if i < maxChoices {
			choices = append(choices, choice{node.ID, record.Name})
		}
		for _, tag := range record.Tags {
			tags[authz.TagPrefix+tag] = true
		}
	}
	for _, tag := range slices.Sorted(maps.Keys(tags))[:min(len(tags), maxChoices)] {
		choices = append(choices, choice{tag, tag})
	}
	return choices, max(len(nodes), len(tags)) > maxChoices
}

func splitList(text, separators string) (items []string) {
	for item := range strings.FieldsFuncSeq(text, func(r rune) bool { return strings.ContainsRune(separators, r) }) {
		if trimmed := strings.TrimSpace(item); trimmed != "" {
			items = append(items, trimmed)
		}
	}
	return items
}

func (f scopeForm) changeFrom(was scopeForm) (change admin.ScopeChange, err error) {
	now, err := f.spec()
	if err != nil {
		return change, err
	}
	before, err := was.spec()
	if err != nil {
		return change, errBadForm
	}
	if len(without(now.Nodes, before.Nodes))+len(without(before.Nodes, now.Nodes)) > 0 {
		change.Nodes = now.Nodes
		change.AllNodes = len(now.Nodes) == 0
	}
	if !slices.Equal(now.Tools, before.Tools) {
		change.Tools = now.Tools
		change.AllTools = len(now.Tools) == 0
	}
	if !slices.Equal(now.Rates, before.Rates) {
		change.Rates = now.Rates
		change.NoRates = len(now.Rates) == 0
	}
	if f.Level != was.Level || f.AlsoApprove != was.AlsoApprove {
		change.ReadOnly, change.Approve = &now.ReadOnly, &now.Approve
	}
	if f.Compact != was.Compact {
		change.List = cmp.Or(now.List, authz.FullList)
	}
	if f.Life != keepExpiry {
		change.ExpiresAt = f.expires()
		change.NeverExpires = f.Life == ""
	}
	// Appending leaves an empty list nil, which IsZero needs.
	change.Permissions = append(change.Permissions, slices.DeleteFunc(slices.Clone(now.Permissions), was.Has)...)
	change.Without = append(change.Without, slices.DeleteFunc(slices.Clone(before.Permissions), f.grants)...)
	return change, nil
}

// reachChangeFrom is changeFrom for a reach, which can have no nodes and has no expiry.
func (f scopeForm) reachChangeFrom(was scopeForm) (change admin.ReachChange, err error) {
	if f.Life = keepExpiry; f.NoNodes {
		f.SomeNodes, f.Nodes, f.MoreNodes = false, nil, ""
	}
	change.ScopeChange, err = f.changeFrom(was)
	change.NoNodes = f.NoNodes && !was.NoNodes
	change.AllNodes = !f.NoNodes && !f.SomeNodes && (was.NoNodes || was.SomeNodes)
	return change, err
}

// grants is Has for a permission, where write includes read.
func (f scopeForm) grants(permission string) bool {
	plugin, reads := strings.CutSuffix(permission, "."+authz.ReadPermission)
	return f.Has(permission) || reads && f.Has(plugin+"."+authz.WritePermission)
}
