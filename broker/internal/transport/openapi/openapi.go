// Package openapi writes an OpenAPI 3.1 document from a list of operations. Their
// schemas come from the Go types that the handlers read and write.
package openapi

import (
	"cmp"
	"encoding/json"
	"io"
	"net/http"
	"reflect"
	"regexp"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/internal/fault"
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
var Wildcard = regexp.MustCompile(`\{(\w+)(?:\.\.\.)?\}`)

var byteStream = reflect.TypeFor[io.Reader]()

// Document returns the JSON that describes the operations.
func Document(operations []Operation) []byte {
	shared := components{}
	paths := map[string]object{}
	for _, op := range operations {
		method, path, _ := strings.Cut(Wildcard.ReplaceAllString(op.Pattern, "{$1}"), " ")
		if paths[path] == nil {
			paths[path] = object{}
		}
		paths[path][strings.ToLower(method)] = op.describe(shared)
	}
	failure := object{
		"description": "A failure, with a stable code and a sentence that says what to do.",
		"content":     shared.content(reflect.TypeFor[fault.Body]()),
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
		"components": object{"schemas": shared.schemas(), "responses": object{"Failure": failure},
			"securitySchemes": object{
				"apiToken":    bearer("The broker's NEXUS_AUTH_TOKEN."),
				"deviceToken": bearer("What a node gets when it pairs."),
				"signIn": object{
					"type": "apiKey", "in": "cookie", "name": "__Host-nexusd_sign_in",
					"description": "The owner's sign-in; over plain HTTP the name has no prefix. " +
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
