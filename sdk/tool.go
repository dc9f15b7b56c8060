package sdk

import (
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"

	"github.com/google/jsonschema-go/jsonschema"
	"golang.org/x/sync/semaphore"

	"github.com/nexusd/nexusd/internal/percaller"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// Tool describes a tool.
type Tool struct {
	Name        string
	Title       string
	Description string
	// ReadOnly promises that no call changes anything. If only some calls do,
	// give the input type a method OnlyReads() bool instead.
	ReadOnly bool
	// Harmless promises that a call only adds, and destroys nothing.
	Harmless bool
	// Local promises that a call reaches nothing outside the broker's own data.
	Local bool
	// Permission names one of the plugin's permissions that a caller needs.
	Permission string
	// Endpoint is the path of an AddEndpoint. Empty means /mcp.
	Endpoint string
	// Meta is the definition's _meta.
	Meta map[string]any
	// Choices lists the values that a string argument may have, by its name.
	Choices map[string][]string
	// Lenient takes arguments as models tend to write them: null or a blank choice for one that is left out, and a
	// choice in any letter case. A call that only reads ignores unknown ones, which its result then says. Any other
	// call is refused for them.
	Lenient bool
	// AtOnce is how many calls run side by side, while others wait. Set it if a small
	// call can take much memory. Zero means any number. Of two or more, one caller gets all but one.
	AtOnce int
	// EditInput may add to the input's schema what a struct cannot say.
	EditInput func(*jsonschema.Schema)
}

// Result is an MCP tool result.
type Result struct {
	// Content holds text, image and other blocks.
	Content    []json.RawMessage `json:"content"`
	Structured json.RawMessage   `json:"structuredContent,omitempty"`
	IsError    bool              `json:"isError,omitempty"`
	Meta       json.RawMessage   `json:"_meta,omitempty"`
}

type textBlock struct {
	Type string `json:"type"`
	Text string `json:"text"`
}

// TextResult returns a result that holds text.
func TextResult(text string) Result {
	block, _ := marshal(textBlock{"text", text}) // two strings always encode
	return Result{Content: []json.RawMessage{block}}
}

// Text returns the result's text blocks, one to a line.
func (r Result) Text() string {
	var texts []string
	for _, raw := range r.Content {
		if block := (textBlock{}); json.Unmarshal(raw, &block) == nil && block.Type == "text" {
			texts = append(texts, block.Text)
		}
	}
	return strings.Join(texts, "\n")
}

type tool struct {
	limiter   *callLimiter
	run       func(ctx context.Context, arguments []byte) (Result, error)
	onlyReads func(arguments []byte) (bool, error)
}

type perCall interface{ OnlyReads() bool }

// AddTool adds a tool whose schemas come from its handler's types.
//
// In is a struct. A field is required unless its json tag has omitempty or omitzero, and its jsonschema tag describes
// it. Arguments that do not fit never reach the handler. Out is a struct or map, a string, or a Result.
func AddTool[In, Out any](p *Plugin, t Tool, handler func(context.Context, In) (Out, error)) {
	input := inputOf[In](t)
	declared := &pb.Tool{Name: t.Name, Permission: t.Permission, Endpoint: t.Endpoint}
	if t.ReadOnly {
		declared.Access = pb.Access_ACCESS_READS
	} else if _, varies := any(new(In)).(perCall); varies {
		declared.Access = pb.Access_ACCESS_PER_CALL
	}
	hints := map[string]bool{"destructiveHint": !t.ReadOnly && !t.Harmless}
	if t.Local {
		hints["openWorldHint"] = false
	}
	var err error
	declared.DefinitionJson, err = marshal(struct {
		Title       string             `json:"title,omitempty"`
		Description string             `json:"description,omitempty"`
		Input       *jsonschema.Schema `json:"inputSchema"`
		Output      *jsonschema.Schema `json:"outputSchema,omitempty"`
		Annotations map[string]bool    `json:"annotations"`
		Meta        map[string]any     `json:"_meta,omitempty"`
	}{t.Title, t.Description, input.schema, outputOf[Out](t), hints, t.Meta})
	panicIf(err, "tool "+t.Name)

	p.manifest.Tools = append(p.manifest.Tools, declared)
	p.tools[t.Name] = &tool{
		limiter: newCallLimiter(t.AtOnce),
		run: func(ctx context.Context, arguments []byte) (Result, error) {
			in, ignored, err := input.parse(arguments)
			if err != nil {
				return Result{}, err
			}
			out, err := handler(ctx, in)
			if err != nil {
				return Result{}, err
			}
			result, err := resultOf(out)
			if len(ignored) > 0 {
				note := fmt.Sprintf("These arguments are unknown, and were ignored: %.500s.",
					strings.Join(ignored, ", "))
				result.Content = append(result.Content, TextResult(note).Content...)
			}
			return result, err
		},
		onlyReads: func(arguments []byte) (bool, error) {
			in, _, err := input.parse(arguments)
			return err == nil && input.onlyReads(&in), err
		},
	}
}

// outputOf describes only structs, whose encoding is always an object.
func outputOf[Out any](t Tool) *jsonschema.Schema {
	out := reflect.TypeFor[Out]()
	if out.Kind() != reflect.Struct || out == reflect.TypeFor[Result]() || forOutput.ownSchema(out) != nil {
		return nil
	}
	schema, err := schemaOf[Out](forOutput)
	panicIf(err, "the output of tool "+t.Name)
	allowNilMaps(schema)
	return schema
}

func resultOf[Out any](out Out) (Result, error) {
	switch out := any(out).(type) {
	case string:
		return TextResult(out), nil
	case Result:
		out.Content = append([]json.RawMessage{}, out.Content...) // never null
		return out, nil
	}
	encoded, err := marshal(&out) // or methods on a pointer would not count
	result := TextResult(string(encoded))
	if len(encoded) > 0 && encoded[0] == '{' {
		result.Structured = encoded
	}
	return result, err
}

// marshal leaves <, > and & readable, since a model reads the text.
func marshal(value any) ([]byte, error) {
	var out strings.Builder
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return []byte(strings.TrimSuffix(out.String(), "\n")), err
}

// callLimiter bounds a tool's concurrent calls. A caller's excess calls wait in its own queue, so they never get ahead
// of another caller's. A nil callLimiter has no bound.
type callLimiter struct {
	all       *semaphore.Weighted
	own       percaller.Semaphore
	perCaller int
}

// newCallLimiter keeps one slot from any single caller, since a slow reader holds its slot
// until its result has been sent.
func newCallLimiter(atOnce int) *callLimiter {
	if atOnce <= 0 {
		return nil
	}
	return &callLimiter{all: semaphore.NewWeighted(int64(atOnce)), perCaller: max(atOnce-1, 1)}
}

// do runs work once there is a slot for it.
func (l *callLimiter) do(ctx context.Context, work func(context.Context) error) error {
	if l == nil {
		return work(ctx)
	}
	caller := CallerOf(ctx)
	share := caller.ID
	if caller.User.Role == Member { // or more tokens would give a member more slots
		share = caller.User.ID
	}
	release, err := l.own.Acquire(ctx, share, l.perCaller)
	if err != nil {
		return err
	}
	defer release()
	if err := l.all.Acquire(ctx, 1); err != nil {
		return err
	}
	defer l.all.Release(1)
	return work(ctx)
}
