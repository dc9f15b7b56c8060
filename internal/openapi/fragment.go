package openapi

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"
)

const schemaPrefix = "#/components/schemas/"

// fragment is what a plugin says of its routes.
type fragment struct {
	Paths      map[string]map[string]object `json:"paths"`
	Components struct {
		Schemas object `json:"schemas"`
	} `json:"components"`
}

// Fragment describes a plugin's operations, for its manifest. It is nil if there is none.
func Fragment(operations []Operation) []byte {
	if len(operations) == 0 {
		return nil
	}
	shared := components{}
	paths := describePaths(operations, shared)
	return encode(object{"paths": paths, "components": object{"schemas": shared.schemas()}})
}

func encode(value any) []byte {
	encoded, _ := json.Marshal(value) // it holds only what JSON can
	return encoded
}

// PathsOf checks a fragment's form, and lists the paths that it describes.
func PathsOf(encoded []byte) ([]string, error) {
	var f fragment
	err := json.Unmarshal(encoded, &f)
	return slices.Sorted(maps.Keys(f.Paths)), err
}

// Part is one plugin's Fragment, which PathsOf has accepted.
type Part struct {
	Plugin   string
	Fragment []byte
}

// addTo puts the plugin's name before its schemas' names, or an operation's id, if they would clash.
func (p Part) addTo(paths map[string]object, schemas object) {
	var f fragment
	if json.Unmarshal(p.Fragment, &f) != nil {
		return
	}
	var prefix string
	for name, schema := range f.Components.Schemas {
		if taken, ok := schemas[name]; ok && !bytes.Equal(encode(taken), encode(schema)) {
			prefix = p.Plugin + "."
		}
	}
	renamed := bytes.ReplaceAll(encode(f), []byte(`"`+schemaPrefix), []byte(`"`+schemaPrefix+prefix))
	f = fragment{}
	_ = json.Unmarshal(renamed, &f) // it has the same form
	for name, schema := range f.Components.Schemas {
		schemas[prefix+name] = schema
	}
	ids := operationIDs(paths)
	for path, methods := range f.Paths {
		paths[path] = object{}
		for method, operation := range methods {
			if id, ok := operation["operationId"].(string); ok && ids[id] {
				operation["operationId"] = p.Plugin + "." + id
			}
			paths[path][method] = operation
		}
	}
}

func operationIDs(paths map[string]object) map[string]bool {
	ids := map[string]bool{}
	for _, methods := range paths {
		for _, operation := range methods {
			if id, ok := operation.(object)["operationId"].(string); ok {
				ids[id] = true
			}
		}
	}
	return ids
}
