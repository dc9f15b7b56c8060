// Package openapi writes an OpenAPI 3.1 document from a list of operations. Their
// schemas come from the Go types that the handlers read and write.
package openapi

import (
	"cmp"
	"encoding/json"
	"io"
	"net/http"
	"path"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
)

type object = map[string]any

// Operation describes one route. The fields are those of api.Route.
type Operation struct {
	Pattern, ID, Summary, Tag string
	Params                    []Param
	// Body and Answer are nil for nothing, and io.Reader for bytes that are not JSON.
	Body, Answer reflect.Type
	Required     []string
	Status       int
	Auth         Auth
}

// Param is a parameter.
type Param struct {
	Name, Description string
	// Type defaults to string.
	Type string
	Enum []string
}

// Auth names the credential that an Operation takes.
type Auth int

// The credentials.
const (
	Owner Auth = iota
	// Host is the local socket.
	Host
	Device
	// InRequest is a secret in the request's body or path.
	InRequest
)

// Wildcard matches a wildcard of a pattern, and captures its name.
var Wildcard = lazyregexp.New(`\{(\w+)(?:\.\.\.)?\}`)

var byteStream = reflect.TypeFor[io.Reader]()

func describePaths(operations []Operation, shared components) map[string]object {
	paths := map[string]object{}
	for _, op := range operations {
		method, path, _ := strings.Cut(Wildcard.ReplaceAllString(op.Pattern, "{$1}"), " ")
		if paths[path] == nil {
			paths[path] = object{}
		}
		paths[path][strings.ToLower(method)] = op.describe(shared)
	}
	return paths
}

// Document returns the JSON that describes the operations, and what plugins have described.
func Document(operations []Operation, plugins []Part) []byte {
	shared := components{}
	paths := describePaths(operations, shared)
	failure := object{
		"description": "A failure, with a stable code and a sentence that says what to do.",
		"content":     shared.content(reflect.TypeFor[fault.Body]()),
	}
	schemas := shared.schemas()
	for _, part := range plugins {
		part.addTo(paths, schemas)
	}
	bearer := func(text string) object { return object{"type": "http", "scheme": "bearer", "description": text} }
	document, _ := json.MarshalIndent(object{ // it holds only maps, lists and strings
		"openapi": "3.1.0",
		"info": object{
			"title": "Nexusd", "version": "1", "license": object{"name": "Apache-2.0", "identifier": "Apache-2.0"},
			"description": "The /v1 API of a Nexusd broker. " +
				"Requests over the socket in its data directory need no credential.",
		},
		"servers":  []object{{"url": "/"}},
		"security": []object{{"apiToken": []string{}}, {"signIn": []string{}}},
		"paths":    paths,
		"components": object{"schemas": schemas, "responses": object{"Failure": failure},
			"securitySchemes": object{
				"apiToken":    bearer("The broker's NEXUS_AUTH_TOKEN."),
				"deviceToken": bearer("What a node gets when it pairs."),
				"signIn": object{
					"type": "apiKey", "in": "cookie", "name": "__Host-nexusd_sign_in",
					"description": "A user's sign-in; over plain HTTP the name has no prefix. " +
						"A change also needs the header X-CSRF-Token.",
				},
			}},
	}, "", " ")
	return append(document, '\n')
}

func (op Operation) describe(shared components) object {
	success := object{"description": http.StatusText(op.Status)}
	if op.Answer != nil {
		success["content"] = shared.content(op.Answer)
	}
	failure := object{"$ref": "#/components/responses/Failure"}
	responses := object{strconv.Itoa(op.Status): success, "default": failure}
	described := object{"operationId": op.ID, "summary": op.Summary, "tags": []string{op.Tag}, "responses": responses}
	if parameters := op.parameters(); len(parameters) > 0 {
		described["parameters"] = parameters
	}
	if op.Body == byteStream {
		described["requestBody"] = object{"required": true, "content": shared.content(op.Body)}
	} else if op.Body != nil {
		schema := schemaOf(op.Body, nil)
		if len(op.Required) > 0 {
			schema["required"] = op.Required
		}
		described["requestBody"] = object{
			"required": len(op.Required) > 0, "content": object{"application/json": object{"schema": schema}},
		}
	}
	switch op.Auth {
	case Host:
		described["security"] = []object{}
		described["description"] = "Only the socket in the data directory opens this."
	case Device:
		described["security"] = []object{{"deviceToken": []string{}}}
	case InRequest:
		described["security"] = []object{}
	}
	return described
}

func (op Operation) parameters() (parameters []object) {
	inPath := map[string]object{}
	for _, match := range Wildcard.FindAllStringSubmatch(op.Pattern, -1) {
		inPath[match[1]] = object{"name": match[1], "in": "path", "required": true, "schema": object{"type": "string"}}
		parameters = append(parameters, inPath[match[1]])
	}
	for _, p := range op.Params {
		parameter := inPath[p.Name]
		if parameter == nil {
			parameter = object{"name": p.Name, "in": "query"}
			parameters = append(parameters, parameter)
		}
		schema := object{"type": cmp.Or(p.Type, "string")}
		if p.Enum != nil {
			schema["enum"] = p.Enum
		}
		parameter["schema"] = schema
		if p.Description != "" {
			parameter["description"] = p.Description
		}
	}
	return parameters
}

// components are the named structs of the answers. jsonschema-go would copy each into
// every place that has it, and a generated client would have as many types.
type components map[string]reflect.Type

func (c components) content(t reflect.Type) object {
	if t == byteStream {
		return object{"application/octet-stream": object{}}
	}
	return object{"application/json": object{"schema": schemaOf(t, c)}}
}

// publishedNames has the schemas that are not named after their Go types. Generated clients use these names.
var publishedNames = map[string]string{
	"AuthnGrant":          "AccessGrant",
	"AuthnToken":          "AccessToken",
	"CatalogRejectedTool": "CatalogSetAside",
	"DiagFinding":         "CheckupFinding",
	"DiagReport":          "CheckupReport",
	"UserLink":            "OwnerLink",
	"UserReset":           "OwnerReset",
	"UserSignInInfo":      "OwnerSignInInfo",
	"UserSummary":         "OwnerSummary",
}

func (c components) refer(t reflect.Type) object {
	name := title(t.Name())
	pkg := title(path.Base(t.PkgPath()))
	if pkg != "Api" && pkg != "Admin" && !strings.HasPrefix(name, pkg) {
		name = pkg + name
	}
	name = cmp.Or(publishedNames[name], name)
	if other, known := c[name]; known && other != t {
		panic("two types would be named " + name)
	}
	c[name] = t
	return object{"$ref": schemaPrefix + name}
}

func title(word string) string { return strings.ToUpper(word[:1]) + word[1:] }

func (c components) schemas() object {
	schemas := object{}
	for len(schemas) < len(c) { // describing one may add others
		for name, t := range c {
			schemas[name] = structSchema(t, c)
		}
	}
	return schemas
}

// schemaOf describes t as encoding/json treats it. With no components it is for a
// request, whose members may all be left out. outer are the types that hold t.
func schemaOf(t reflect.Type, shared components, outer ...reflect.Type) object {
	if slices.Contains(outer, t) {
		return object{}
	}
	outer = append(outer, t)
	switch kind := t.Kind(); {
	case t == reflect.TypeFor[time.Time]():
		return object{"type": "string", "format": "date-time"}
	case kind == reflect.Pointer:
		return schemaOf(t.Elem(), shared, outer...)
	case kind == reflect.Interface || t.Implements(reflect.TypeFor[json.Marshaler]()):
		return object{}
	case kind == reflect.Struct && shared != nil && t.Name() != "":
		return shared.refer(t)
	case kind == reflect.Struct:
		return structSchema(t, shared, outer...)
	case kind == reflect.Map:
		return object{"type": "object", "additionalProperties": schemaOf(t.Elem(), shared, outer...)}
	case kind == reflect.Slice && t.Elem().Kind() == reflect.Uint8:
		return object{"type": "string", "contentEncoding": "base64"}
	case kind == reflect.Slice:
		return object{"type": "array", "items": schemaOf(t.Elem(), shared, outer...)}
	case kind == reflect.String:
		return object{"type": "string"}
	case kind == reflect.Bool:
		return object{"type": "boolean"}
	case kind == reflect.Float32 || kind == reflect.Float64:
		return object{"type": "number"}
	}
	return object{"type": "integer"}
}

func structSchema(t reflect.Type, shared components, outer ...reflect.Type) object {
	properties := object{}
	var required []string
	for _, field := range reflect.VisibleFields(t) {
		tag := strings.Split(field.Tag.Get("json"), ",")
		if field.Anonymous || !field.IsExported() || tag[0] == "-" {
			continue
		}
		name := cmp.Or(tag[0], field.Name)
		options := tag[1:]
		schema := schemaOf(field.Type, shared, outer...)
		if slices.Contains(options, "string") {
			schema = object{"type": "string"}
		}
		if shared != nil && !slices.Contains(options, "omitempty") && !slices.Contains(options, "omitzero") {
			required = append(required, name)
			schema = orNull(field.Type, schema)
		}
		properties[name] = schema
	}
	schema := object{"type": "object", "properties": properties}
	if len(required) > 0 {
		schema["required"] = required
	}
	return schema
}

// orNull allows for a nil that is written out.
func orNull(t reflect.Type, schema object) object {
	switch {
	case !slices.Contains([]reflect.Kind{reflect.Pointer, reflect.Slice, reflect.Map}, t.Kind()):
	case schema["type"] != nil:
		schema["type"] = []any{schema["type"], "null"}
	case schema["$ref"] != nil:
		return object{"oneOf": []object{schema, {"type": "null"}}}
	}
	return schema
}
