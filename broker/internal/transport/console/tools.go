package console

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"html/template"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/page"
)

const (
	maxNamedNodes = 3
	maxRejected   = 100
)

// tool is an entry of the catalogue, with what its definition says.
type tool struct {
	admin.Tool
	// Listed is the description that clients get.
	Listed, Summary       string
	Bytes                 int
	ReadOnly, Destructive bool

	definition mcp.Object
}

func describeTool(entry admin.Tool) tool {
	definition := entry.Definition()
	hints := definition.Object("annotations")
	description := definition.Text("description")
	summary, _, _ := strings.Cut(strings.Replace(description, ". ", ".\n", 1), "\n")
	readOnly := hints.Flag("readOnlyHint")
	return tool{
		Tool: entry, Listed: description, Summary: catalog.Clip(summary, 160), definition: definition,
		Bytes:    len(definition.JSON()),
		ReadOnly: readOnly, Destructive: !readOnly && string(hints.Get("destructiveHint")) != "false",
	}
}

// Where names its first few nodes.
func (t tool) Where() string {
	var names []string
	for _, node := range t.Nodes[:min(len(t.Nodes), maxNamedNodes)] {
		names = append(names, node.Record().Name)
	}
	return cmp.Or(nameSome(names, len(t.Nodes)), "The broker")
}

// nameSome names the first few of count nodes.
func nameSome(names []string, count int) string {
	names = names[:min(len(names), maxNamedNodes)]
	if more := count - len(names); more > 0 {
		return strings.Join(names, ", ") + " and " + humanize.Comma(int64(more)) + " more"
	}
	return strings.Join(names, ", ")
}

// rejectedTool is one reason, and the nodes that it holds for.
type rejectedTool struct {
	catalog.RejectedTool
	First  string
	Others int
}

// toolStates filter the catalogue, by the query's "state".
var toolStates = map[string]func(admin.Tool) bool{
	"featured": func(t admin.Tool) bool { return t.Featured },
	"hidden":   func(t admin.Tool) bool { return t.Hidden },
	"changed":  func(t admin.Tool) bool { return t.Changed },
	"left-out": func(t admin.Tool) bool { return t.LeftOut },
}

var stateChoices = []choice{
	{"", "All"}, {"featured", "Featured"}, {"hidden", "Hidden"}, {"changed", "Changed"}, {"left-out", "Left out"},
}

func showTools(r *request) error {
	words, inState := r.search(), toolStates[r.Query("state")]
	unwanted := func(t admin.Tool) bool {
		return !strings.Contains(strings.ToLower(t.Name), words) || inState != nil && !inState(t)
	}
	entries, pager := paginate(r, slices.DeleteFunc(r.admin.Tools(), unwanted), 50)
	var shown []tool
	for _, entry := range entries {
		shown = append(shown, describeTool(entry))
	}
	reasons := r.rejectedTools(words)
	return r.show("tools.html", map[string]any{
		"Tools": shown, "Pager": pager, "Rejected": reasons[:min(len(reasons), maxRejected)],
		"MoreRejected": max(len(reasons)-maxRejected, 0), "HasNodes": len(r.admin.Nodes()) > 0,
		"Warnings": r.toolWarnings(), "States": stateChoices,
	})
}

// rejectedTools lists the copies of central tools last, since they are no fault.
func (r *request) rejectedTools(words string) []*rejectedTool {
	seen := map[catalog.RejectedTool]*rejectedTool{}
	byCentral := map[bool][]*rejectedTool{}
	for _, node := range r.admin.Nodes() {
		for _, reason := range node.Offer().Rejected {
			if known := seen[reason]; known != nil {
				known.Others++
			} else if strings.Contains(strings.ToLower(reason.Tool), words) {
				seen[reason] = &rejectedTool{RejectedTool: reason, First: node.Record().Name}
				byCentral[reason.Central] = append(byCentral[reason.Central], seen[reason])
			}
		}
	}
	return append(byCentral[false], byCentral[true]...)
}

const maxShownResult = 256 << 10

// toolPage is a tool's page, on which it can be called.
type toolPage struct {
	tool
	Fields []field
	Result *result
	// goneNode is set if the node that was chosen does not have the tool any more.
	goneNode error
}

func findToolPage(r *request) (toolPage, error) {
	entry, err := r.admin.Tool(r.PathValue("tool"))
	chosen := chosenNode(r)
	switch {
	case err != nil && chosen != "":
		return toolPage{}, r.errNodeGone(chosen)
	case err != nil:
		return toolPage{}, err
	}
	t := toolPage{tool: describeTool(entry)}
	t.Fields = fieldsOf(t.definition.Object("inputSchema"))
	slices.SortStableFunc(t.Fields, func(a, b field) int { return t.rank(a) - t.rank(b) })
	for i := range t.Fields {
		if t.rank(t.Fields[i]) == 0 {
			t.Fields[i], t.goneNode = r.nodeField(t.Nodes, chosen)
		} else if f := &t.Fields[i]; r.PostForm.Has(f.Input()) {
			f.Value = f.typed(r.PostForm)
		}
	}
	return t, nil
}

// rank puts the node first, and then the required fields.
func (t toolPage) rank(f field) int {
	switch {
	case f.Name == catalog.NodeID && len(t.Nodes) > 0:
		return 0
	case f.Required:
		return 1
	}
	return 2
}

func showTool(r *request) error {
	t, err := findToolPage(r)
	if err != nil {
		return err
	}
	return r.withProblem(cmp.Or(r.problem, t.goneNode)).showToolPage(t)
}

func (r *request) showToolPage(t toolPage) error {
	nodes, pager := paginate(r, t.Nodes, 20)
	return r.show("tool.html", map[string]any{
		"Tool": t, "Nodes": r.admin.Describe(nodes), "Pager": pager, "Definition": indented(t.definition.JSON()),
		"Curates": r.Administers(),
	})
}

func callTool(r *request) error {
	t, err := findToolPage(r)
	if err := cmp.Or(err, t.goneNode); err != nil {
		return err
	}
	more := strings.TrimSpace(r.PostFormValue("more"))
	arguments, err := mcp.ParseObject(mcp.Raw(more))
	if err != nil && more != "" {
		return page.At("more",
			fault.New(fault.InvalidArgument, `The further arguments must be a JSON object, such as {"a": 1}.`))
	}
	for _, f := range t.Fields {
		value, err := f.read(r.PostForm)
		switch {
		case err != nil:
			return err
		case value == nil && f.Required && arguments.Get(f.Name) == nil:
			return f.refuse("%s is required.", f.Label)
		case value == nil:
		case arguments.Get(f.Name) != nil:
			return f.refuse("%s is in its field, and in the further arguments too. Give it once.", f.Name)
		default:
			arguments.Set(f.Name, value)
		}
	}
	encoded := arguments.JSON()
	if err := r.admit(&encoded); err != nil {
		return err
	}
	var resultMemory memory.Reservation
	defer resultMemory.Release()
	began := time.Now()
	answer, err := r.admin.Call(r.Context(), call.Request{
		Tool: t.Name, Arguments: encoded, Memory: &resultMemory,
	})
	if refused, ok := errors.AsType[*mcp.Error](err); ok {
		answer = mcp.AsObject(mcp.ErrorResult(refused.Error()))
	} else if err != nil {
		return err
	}
	t.Result = r.readResult(answer, time.Since(began))
	return r.showToolPage(t)
}

type result struct {
	Failed       bool
	Milliseconds float64
	Text         string
	Pictures     []template.URL
	Download     string
	JSON         string
}

func (r *request) readResult(answer mcp.Object, took time.Duration) *result {
	shown := &result{Failed: answer.Flag("isError"), Milliseconds: took.Seconds() * 1000, JSON: indented(answer.JSON())}
	var texts []string
	for _, raw := range answer.Array("content") {
		block := mcp.AsObject(raw)
		picture, err := base64.StdEncoding.DecodeString(block.Text("data"))
		if kind := http.DetectContentType(picture); err == nil && strings.HasPrefix(kind, "image/") {
			shown.Pictures = append(shown.Pictures, dataURL(kind, picture))
		} else if text := block.Text("text"); text != "" {
			texts = append(texts, indented([]byte(text)))
		}
	}
	shown.Text = catalog.Clip(strings.Join(texts, "\n\n"), maxShownResult)
	link := answer.Object("structuredContent").Text("url")
	if strings.HasPrefix(link, r.console.PublicURL+"/artifacts/") {
		shown.Download = link
	}
	return shown
}

// indented lays out JSON, leaves other text as it is, and cuts both to fit a page.
func indented(text []byte) string {
	const maxDepth = 32 // each level widens every line
	var laidOut bytes.Buffer
	if len(text) <= maxShownResult && !bounds.DeeperThan(text, maxDepth) &&
		json.Indent(&laidOut, text, "", "  ") == nil {
		text = laidOut.Bytes()
	}
	return catalog.Clip(string(text), maxShownResult)
}

// Past maxNodeChoices, a tool's node is typed and not chosen.
const maxNodeChoices = 200

// chosenNode is the name or id that a tool's form was sent with, or else the one that its link named.
func chosenNode(r *request) string {
	typed := field{Name: catalog.NodeID}.typed(r.PostForm)
	var picked string
	_ = json.Unmarshal([]byte(typed), &picked) // an option's value is JSON, and a typed name is not
	return cmp.Or(picked, typed, r.Query("node"))
}

// nodeField never substitutes another node for the chosen one. If that is not among nodes, it says so.
func (r *request) nodeField(nodes []*fleet.Node, chosen string) (f field, gone error) {
	f = field{Name: catalog.NodeID, Label: "Node", Kind: "text", Required: true, Help: "Its name or id.", Value: chosen}
	found, _ := r.admin.FindNode(chosen)
	wanted := found.Node // nil for one that is removed
	if chosen != "" && !slices.Contains(nodes, wanted) {
		gone = r.errNodeGone(chosen)
	}
	if len(nodes) > maxNodeChoices {
		return f, gone
	}
	f = field{Name: f.Name, Label: f.Label, Kind: "choice", Required: true}
	for _, node := range nodes {
		option := choice{string(mcp.Quote(node.ID)), node.Record().Name}
		online := node.Link.Status().Online
		if node == wanted || chosen == "" && online && f.Value == "" {
			f.Value = option.Value
		}
		if !online {
			option.Label += " (offline)"
		}
		f.Choices = append(f.Choices, option)
	}
	return f, gone
}

func (r *request) errNodeGone(chosen string) error {
	const advice = "No call was made. Choose another node."
	node, err := r.admin.FindNode(chosen)
	switch {
	case err != nil:
		return fault.New(fault.UnknownNode, "The node that you chose is gone: it was removed or renamed. %s", advice)
	case !node.Info().Enabled:
		return fault.New(fault.NodeDisabled,
			"The node %s is gone from this list: it is disabled. %s", node.Record().Name, advice)
	}
	return fault.New(fault.UnknownTool,
		"The node %s is gone from this list: it does not have this tool. %s", node.Record().Name, advice)
}
