package console

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"html/template"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/page"
)

const maxShownResult = 256 << 10

// trial is a tool's page, on which it can be called.
type toolPage struct {
	tool
	Fields []field
	Result *result
	// GoneNode is set if the node that was chosen does not have the tool any more.
	GoneNode *fault.Error
}

func (c *Console) findToolPage(v *request) (toolPage, error) {
	entries := c.Calls.Tools.For(v.SignIn.Principal).Entries()
	at := slices.IndexFunc(entries, func(e toolset.Entry) bool { return e.Name == v.PathValue("tool") })
	if at < 0 {
		if node := chosenNode(v); node != "" {
			return toolPage{}, c.errNodeGone(node)
		}
		return toolPage{}, fault.New(fault.UnknownTool, "No node or plugin has a tool of that name.")
	}
	t := toolPage{tool: describeTool(entries[at])}
	t.Fields = fieldsOf(t.definition.Object("inputSchema"))
	slices.SortStableFunc(t.Fields, func(a, b field) int { return t.rank(a) - t.rank(b) })
	for i := range t.Fields {
		if t.rank(t.Fields[i]) == 0 {
			t.Fields[i], t.GoneNode = c.nodeField(t.Nodes, chosenNode(v))
		} else if f := &t.Fields[i]; v.PostForm.Has(f.Input()) {
			f.Value = f.typed(v.PostForm)
		}
	}
	return t, nil
}

func (t toolPage) rank(f field) int {
	switch {
	case f.Name == catalog.NodeID && len(t.Nodes) > 0:
		return 0
	case f.Required:
		return 1
	}
	return 2
}

func (c *Console) showTool(v *request) error {
	t, err := c.findToolPage(v)
	if err != nil {
		return err
	}
	if v.problem == nil && t.GoneNode != nil {
		v.problem = t.GoneNode
	}
	return v.showToolPage(t)
}

func (v *request) showToolPage(t toolPage) error {
	pager := page.Paginate(v.Request, len(t.Nodes), 20)
	return v.show("tool.html", map[string]any{
		"Tool": t, "Nodes": describe(t.Nodes[pager.Start:pager.End]), "Pager": pager,
		"Definition": indented(t.definition.JSON()),
	})
}

func (c *Console) callTool(v *request) error {
	t, err := c.findToolPage(v)
	if err != nil {
		return err
	}
	if t.GoneNode != nil {
		return t.GoneNode
	}
	more := strings.TrimSpace(v.PostFormValue("more"))
	arguments, err := mcp.ParseObject(mcp.Raw(more))
	if err != nil && more != "" {
		return fault.New(fault.InvalidArgument, `The further arguments must be a JSON object, such as {"a": 1}.`)
	}
	for _, f := range t.Fields {
		if value, err := f.read(v.PostForm); err != nil {
			return err
		} else if value != nil && arguments.Get(f.Name) != nil {
			return fault.New(fault.InvalidArgument,
				"%s is in its field, and in the further arguments too. Give it once.", f.Name)
		} else if value != nil {
			arguments.Set(f.Name, value)
		}
	}
	var answer mcp.Raw
	began := time.Now()
	if err := v.ask(v.Context(), http.MethodPost, route("tools", t.Name, "call"), arguments.JSON(), &answer); err != nil {
		return err
	}
	t.Result = c.readResult(mcp.AsObject(answer), time.Since(began))
	return v.showToolPage(t)
}

type result struct {
	Failed       bool
	Milliseconds float64
	Text         string
	Pictures     []template.URL
	Download     string
	JSON         string
}

func (c *Console) readResult(answer mcp.Object, took time.Duration) *result {
	r := &result{Failed: answer.Flag("isError"), Milliseconds: took.Seconds() * 1000, JSON: indented(answer.JSON())}
	var texts []string
	for _, raw := range answer.Array("content") {
		block := mcp.AsObject(raw)
		picture, err := base64.StdEncoding.DecodeString(block.Text("data"))
		if kind := http.DetectContentType(picture); err == nil && strings.HasPrefix(kind, "image/") {
			r.Pictures = append(r.Pictures,
				template.URL("data:"+kind+";base64,"+
					block.Text("data"))) //nolint:gosec // the type is ours, and the rest base64
		} else if text := block.Text("text"); text != "" {
			texts = append(texts, indented([]byte(text)))
		}
	}
	r.Text = catalog.Clip(strings.Join(texts, "\n\n"), maxShownResult)
	if link := answer.Object("structuredContent").Text("url"); strings.HasPrefix(link, c.PublicURL+"/artifacts/") {
		r.Download = link
	}
	return r
}

// indented lays out JSON, leaves other text as it is, and cuts both to fit a page.
func indented(text []byte) string {
	const deepest = 32 // each level widens every line
	var laidOut bytes.Buffer
	if len(text) <= maxShownResult && !mcp.DeeperThan(text, deepest) && json.Indent(&laidOut, text, "", "  ") == nil {
		text = laidOut.Bytes()
	}
	return catalog.Clip(string(text), maxShownResult)
}
