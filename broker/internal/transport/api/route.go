package api

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"reflect"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/transport/openapi"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Route declares one route, which takes a Body and gives an Answer. Each is JSON, unless it is None or an io.Reader.
type Route[Body, Answer any] struct {
	// Pattern is the method and the path, as http.ServeMux takes them.
	Pattern string
	// ID is what a generated client calls the route.
	ID, Summary string
	// Params describes the query, and those parts of the path that need it.
	Params []Param
	// Required names the members that the body must have.
	Required []string
	// Status is that of a success; the default is 200.
	Status int
	// Auth defaults to the owner's credentials.
	Auth openapi.Auth
	// Shape is a value whose type describes an Answer that passes through undecoded.
	Shape any

	// serve is nil for a route that another package or a plugin serves.
	serve func(*request, Body) (Answer, error)
	// decode replaces request.decode.
	decode func(*request, *Body) error
	// query is set by WithQuery.
	query url.Values
}

// None is the Body or the Answer of a route that has none.
type None struct{}

// Param describes a parameter.
type Param = openapi.Param

// AnyRoute is a Route, whatever its types.
type AnyRoute interface{ endpoint(tag string) endpoint }

// Routes groups routes by their OpenAPI tag.
type Routes = map[string][]AnyRoute

// endpoint is a Route without its type parameters.
type endpoint struct {
	openapi.Operation
	serve func(*request) (answer any, err error) // or nil
}

func endpoints(groups Routes) (all []endpoint) {
	for tag, routes := range groups {
		for _, route := range routes {
			all = append(all, route.endpoint(tag))
		}
	}
	return all
}

func (route Route[Body, Answer]) endpoint(tag string) endpoint {
	e := endpoint{Operation: openapi.Operation{
		Pattern: route.Pattern, ID: route.ID, Summary: route.Summary, Tag: tag, Params: route.Params,
		Required: route.Required, Status: cmp.Or(route.Status, http.StatusOK), Auth: route.Auth,
		Body: describedType[Body](), Answer: cmp.Or(reflect.TypeOf(route.Shape), describedType[Answer]()),
	}}
	if route.serve != nil {
		e.serve = func(r *request) (any, error) {
			var body Body
			if err := route.read(r, &body); err != nil {
				return nil, err
			}
			return route.serve(r, body)
		}
	}
	return e
}

type anyObject = map[string]json.RawMessage

// describedType is nil for None. Undecoded JSON is described as an object.
func describedType[T any]() reflect.Type {
	switch any(new(T)).(type) {
	case *None:
		return nil
	case *mcp.Raw:
		return reflect.TypeFor[anyObject]()
	}
	return reflect.TypeFor[T]()
}

func (route Route[Body, Answer]) read(r *request, body *Body) (err error) {
	if stream, ok := any(body).(*io.Reader); ok {
		*stream = r.Body
		return nil
	}
	r.body, err = r.api.Limits.Read(r.w, r.Request, r.actor.ID, &r.bodyMemory)
	if _, ignored := any(body).(*None); ignored || err != nil {
		return err
	}
	if route.decode != nil {
		return route.decode(r, body)
	}
	return r.decode(body)
}

// WithQuery returns the route with a query, for Call, Send or Open.
func (route Route[Body, Answer]) WithQuery(query url.Values) Route[Body, Answer] {
	route.query = query
	return route
}

// Call requests the route with no body. args are the values of the pattern's wildcards, in order.
func (route Route[Body, Answer]) Call(ctx context.Context, client *Client, args ...string) (Answer, error) {
	return decodeAnswer[Answer](route.open(ctx, client, nil, args))
}

// Send is Call with a body.
func (route Route[Body, Answer]) Send(ctx context.Context, client *Client, body Body, args ...string) (Answer, error) {
	return decodeAnswer[Answer](route.Open(ctx, client, body, args...))
}

// Open is Send for an answer that the caller reads, and closes, itself.
func (route Route[Body, Answer]) Open(
	ctx context.Context, client *Client, body Body, args ...string,
) (io.ReadCloser, error) {
	return route.open(ctx, client, body, args)
}

func (route Route[Body, Answer]) open(ctx context.Context, c *Client, body any, args []string) (io.ReadCloser, error) {
	method, target, _ := strings.Cut(route.Pattern, " ")
	wildcards := openapi.Wildcard.FindAllString(target, -1)
	if len(wildcards) != len(args) {
		return nil, fmt.Errorf("%s takes %d arguments, not %d", route.Pattern, len(wildcards), len(args))
	}
	for i, wildcard := range wildcards {
		target = strings.Replace(target, wildcard, url.PathEscape(args[i]), 1)
	}
	if len(route.query) > 0 {
		target += "?" + route.query.Encode()
	}
	return c.Open(ctx, method, target, body)
}

func decodeAnswer[Answer any](content io.ReadCloser, err error) (answer Answer, _ error) {
	if err != nil {
		return answer, err
	}
	defer content.Close()
	err = json.NewDecoder(content).Decode(&answer)
	return answer, err
}
