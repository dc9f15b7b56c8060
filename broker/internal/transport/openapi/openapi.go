// Package openapi writes an OpenAPI 3.1 document from a list of operations. Their
// schemas come from the Go types that the handlers read and write.
package openapi

import (
	"cmp"
	"encoding/json"
	"net/http"
	"reflect"
	"regexp"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/internal/fault"
)

type object = map[string]any

// Operation describes one route.
type Operation struct {
	// Route is its pattern, as the mux has it.
	Route string
	// ID is what a generated client calls it.
	ID, Summary string
	// Params describes the query, and those parts of the path that need it.
	Params []Param
	// Body and Answer are values of the types that are sent, or nil for nothing.
	Body, Answer any
	// Required names the members that Body must have.
	Required []string
	// Status is that of a success; the default is 200.
	Status int
	// OpenedBy defaults to Owner.
	OpenedBy Credential
}

// Param is a parameter.
type Param struct {
	Name, Description string
	// Type defaults to string.
	Type string
	Enum []string
}

// Bytes is a Body or an Answer that is not JSON.
type Bytes struct{}

// Credential says who may call an Operation.
type Credential int

// The credentials.
const (
	Owner Credential = iota
	// Host is the local socket.
	Host
	Device
	// InRequest is a secret in the request's body or path.
	InRequest
)

var pathParam = regexp.MustCompile(`\{(\w+)(?:\.\.\.)?\}`)

// Document returns the JSON that describes the groups of operations, which are keyed by their tags.
func Document(groups map[string][]Operation) []byte {
	shared := components{}
	paths := map[string]object{}
	for tag, operations := range groups {
		for _, op := range operations {
			method, path, _ := strings.Cut(pathParam.ReplaceAllString(op.Route, "{$1}"), " ")
			if paths[path] == nil {
				paths[path] = object{}
			}
			paths[path][strings.ToLower(method)] = op.describe(tag, shared)
		}
	}
	failure := object{
		"description": "A failure, with a stable code and a sentence that says what to do.",
		"content":     shared.content(fault.Body{}),
	}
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
				"apiToken": object{
					"type": "http", "scheme": "bearer", "description": "The broker's NEXUS_AUTH_TOKEN.",
				},
				"deviceToken": object{
					"type": "http", "scheme": "bearer", "description": "What a node gets when it pairs.",
				},
				"signIn": object{
					"type": "apiKey", "in": "cookie", "name": "__Host-nexusd_sign_in",
					"description": "The owner's sign-in; over plain HTTP the name has no prefix. " +
						"A change also needs the header X-CSRF-Token.",
				},
			}},
	}, "", " ")
	return append(document, '\n')
}

func (op Operation) describe(tag string, shared components) object {
	status := cmp.Or(op.Status, http.StatusOK)
	success := object{"description": http.StatusText(status)}
	if op.Answer != nil {
		success["content"] = shared.content(op.Answer)
	}
	described := object{
		"operationId": op.ID, "summary": op.Summary, "tags": []string{tag},
		"responses": object{strconv.Itoa(status): success, "default": object{"$ref": "#/components/responses/Failure"}},
	}
	if parameters := op.parameters(); len(parameters) > 0 {
		described["parameters"] = parameters
	}
	if op.Body == (Bytes{}) {
		described["requestBody"] = object{"required": true, "content": shared.content(op.Body)}
	} else if op.Body != nil {
		schema := schemaOf(reflect.TypeOf(op.Body), nil)
		if len(op.Required) > 0 {
			schema["required"] = op.Required
		}
		described["requestBody"] = object{
			"required": len(op.Required) > 0, "content": object{"application/json": object{"schema": schema}},
		}
	}
	switch op.OpenedBy {
	case Host:
		described["security"], described["description"] = []object{}, "Only the socket in the data directory "+
			"opens this."
	case Device:
		described["security"] = []object{{"deviceToken": []string{}}}
	case InRequest:
		described["security"] = []object{}
	}
	return described
}

func (op Operation) parameters() (parameters []object) {
	inPath := map[string]object{}
	for _, match := range pathParam.FindAllStringSubmatch(op.Route, -1) {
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
