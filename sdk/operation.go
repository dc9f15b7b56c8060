package sdk

import (
	"net/http"
	"reflect"
	"strings"

	"github.com/nexusd/nexusd/internal/openapi"
)

// Operation describes a route that people call, for the broker's OpenAPI description.
type Operation struct {
	// Pattern is the method and the path, such as "GET /v1/todo/{id}".
	Pattern string
	// ID is what a generated client calls the route.
	ID, Summary string
	// Params describes the query.
	Params []Param
	// Required names the members that the body must have.
	Required []string
	// Members opens the route to the audience of that name. It is otherwise for admins.
	Members bool
	// OnlyReads says that it changes nothing although its method is not GET, so PLUGIN.read is enough for a member.
	OnlyReads bool
}

// Param is a parameter of a query. Its Type is that of a JSON schema, and a string by default.
type Param = openapi.Param

// None is the body or the answer of an Operation that has none.
type None = struct{}

// AddOperation is Handle for the Owner or for Members, and describes the route. Body and Answer are the types of
// its JSON, None, or io.Reader for other bytes.
func AddOperation[Body, Answer any](p *Plugin, op Operation, handler http.Handler) {
	if !strings.Contains(op.Pattern, " /") || op.ID == "" {
		panic("sdk: the operation " + op.Pattern + " needs a method, a path and an ID")
	}
	p.handleForPeople(op.Pattern, handler, op.Members, op.OnlyReads)
	p.operations = append(p.operations, openapi.Operation{
		Pattern: op.Pattern, ID: op.ID, Summary: op.Summary, Tag: p.manifest.GetName(), Params: op.Params,
		Required: op.Required, Body: describedType[Body](), Answer: describedType[Answer](), Status: http.StatusOK,
	})
}

func describedType[T any]() reflect.Type {
	if t := reflect.TypeFor[T](); t != reflect.TypeFor[None]() {
		return t
	}
	return nil
}
