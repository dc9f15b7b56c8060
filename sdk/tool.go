package sdk

import (
	"context"
	"encoding/json"
	"reflect"
	"strings"

	"github.com/google/jsonschema-go/jsonschema"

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
	// Permission names one of the plugin's permissions that a caller needs.
	Permission string
	// Endpoint is the path of an AddEndpoint. Empty means /mcp.
	Endpoint string
	// Meta is the definition's _meta.
	Meta map[string]any
	// EditInput may add to the input's schema what a struct cannot say, such as an enum.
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
	run       func(ctx context.Context, arguments []byte) (Result, error)
	onlyReads func(arguments []byte) (bool, error)
}

type perCall interface{ OnlyReads() bool }

// AddTool adds a tool whose schemas come from its handler's types.
//
// In is a struct. A field is required unless its json tag has omitempty or
// omitzero, and its jsonschema tag describes it. Arguments that do not fit never
// reach the handler. Out is a struct or map, a string, or a Result.
func AddTool[In, Out any](p *Plugin, t Tool, handler func(context.Context, In) (Out, error)) {
	input, parse := inputOf[In](t)
	declared := &pb.Tool{Name: t.Name, Permission: t.Permission, Endpoint: t.Endpoint}
	if t.ReadOnly {
		declared.Access = pb.Access_ACCESS_READS
	} else if _, varies := any(new(In)).(perCall); varies {
		declared.Access = pb.Access_ACCESS_PER_CALL
	}
	var err error
	declared.DefinitionJson, err = marshal(struct {
		Title       string             `json:"title,omitempty"`
		Description string             `json:"description,omitempty"`
		Input       *jsonschema.Schema `json:"inputSchema"`
		Output      *jsonschema.Schema `json:"outputSchema,omitempty"`
		Annotations map[string]bool    `json:"annotations"`
		Meta        map[string]any     `json:"_meta,omitempty"`
	}{t.Title, t.Description, input, outputOf[Out](t), map[string]bool{"destructiveHint": !t.ReadOnly && !t.Harmless}, t.Meta})
	mustNot(err, "tool "+t.Name)

	p.manifest.Tools = append(p.manifest.Tools, declared)
	p.tools[t.Name] = &tool{
		run: func(ctx context.Context, arguments []byte) (Result, error) {
			in, err := parse(arguments)
			if err != nil {
				return Result{}, err
			}
			out, err := handler(ctx, in)
			if err != nil {
				return Result{}, err
			}
			return resultOf(out)
		},
		onlyReads: func(arguments []byte) (bool, error) {
			in, err := parse(arguments)
			classified, varies := any(&in).(perCall)
			return err == nil && varies && classified.OnlyReads(), err
		},
	}
}

func inputOf[In any](t Tool) (*jsonschema.Schema, func([]byte) (In, error)) {
	schema, err := schemaOf[In](forInput)
	mustNot(err, "the input of tool "+t.Name)
	if schema.Properties == nil {
		schema.Properties = map[string]*jsonschema.Schema{} // some clients demand it
	}
	if t.EditInput != nil {
		t.EditInput(schema)
	}
	resolved, err := schema.Resolve(nil)
	mustNot(err, "the input of tool "+t.Name)
	return schema, func(arguments []byte) (in In, err error) {
		var generic any
		if err = json.Unmarshal(arguments, &generic); err == nil {
			err = resolved.Validate(generic)
		}
		if err == nil {
			err = json.Unmarshal(arguments, &in)
		}
		if err != nil {
			err = Errorf(InvalidArgument, "The arguments do not fit the schema of %s: %s.", t.Name, strings.TrimPrefix(err.Error(), "validating root: "))
		}
		return in, err
	}
}

// outputOf describes only structs, whose encoding is always an object.
func outputOf[Out any](t Tool) *jsonschema.Schema {
	if out := reflect.TypeFor[Out](); out.Kind() != reflect.Struct || out == reflect.TypeFor[Result]() || forOutput.ownSchema(out) != nil {
		return nil
	}
	schema, err := schemaOf[Out](forOutput)
	mustNot(err, "the output of tool "+t.Name)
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
