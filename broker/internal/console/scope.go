package console

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/broker/internal/access"
)

// offered bounds the tags, and the nodes, that get a box to tick. The rest can be typed.
const offered = 24

// choice is a box to tick, or an option.
type choice struct{ Value, Label string }

var lives = []choice{{"", "When I revoke it"}, {"1h", "In an hour"}, {"24h", "In a day"}, {"168h", "In 7 days"}, {"720h", "In 30 days"}, {"2160h", "In 90 days"}}

// scopeChoices is the data of the part "scope".
func (c *Console) scopeChoices() map[string]any {
	nodes, more := c.nodeChoices()
	return map[string]any{"Lives": lives, "Nodes": nodes, "MoreNodes": more, "Permissions": c.Plugins.Permissions()}
}

func (c *Console) nodeChoices() (choices []choice, more bool) {
	tags := map[string]bool{}
	nodes := c.Fleet.Nodes()
	for i, node := range nodes {
		record := node.Record()
		if i < offered {
			choices = append(choices, choice{node.ID, record.Name})
		}
		for _, tag := range record.Tags {
			tags[access.TagPrefix+tag] = true
		}
	}
	for _, tag := range slices.Sorted(maps.Keys(tags))[:min(len(tags), offered)] {
		choices = append(choices, choice{tag, tag})
	}
	return choices, max(len(nodes), len(tags)) > offered
}

func listed(text, separators string) (items []string) {
	for item := range strings.FieldsFuncSeq(text, func(r rune) bool { return strings.ContainsRune(separators, r) }) {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}

// chosenScope reads the form, which has no say in onlyNode if that is set. Where it contradicts itself, the narrower reading counts.
func (c *Console) chosenScope(v *visit, onlyNode string) (scope access.ScopeSpec, expires time.Time, err error) {
	level := v.PostFormValue("level")
	scope = access.ScopeSpec{Tools: listed(v.PostFormValue("tools"), ", "), Approve: level == "approve", ReadOnly: level != "approve" && level != "full"}
	if life := v.PostFormValue("life"); life != "" {
		period, _ := time.ParseDuration(life) // a damaged one ends at once
		expires = time.Now().Add(period).Truncate(time.Second)
	}
	if onlyNode != "" {
		scope.Nodes = []string{onlyNode}
		return scope, expires, nil
	}
	for _, permission := range c.Plugins.Permissions() {
		if v.Ticked("permission", permission.Name) {
			scope.Permissions = append(scope.Permissions, permission.Name)
		}
	}
	nodes := slices.Concat(v.PostForm["node"], listed(v.PostFormValue("more_nodes"), ","))
	if len(nodes) == 0 && v.PostFormValue("reach") != "all" {
		return scope, expires, fault.New(fault.InvalidArgument, "Tick at least one machine or tag, or choose all machines.")
	}
	scope.Nodes, err = c.Fleet.Selectors(nodes)
	return scope, expires, err
}
