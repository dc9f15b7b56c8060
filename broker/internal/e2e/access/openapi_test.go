package access

import (
	"encoding/json"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

type apiContent struct {
	Content map[string]struct{ Schema json.RawMessage }
}

type apiOperation struct {
	OperationID string
	RequestBody apiContent
	Responses   map[string]apiContent
}

type apiDescription struct {
	Paths      map[string]map[string]apiOperation
	Components struct {
		Schemas   map[string]map[string]any
		Responses struct{ Failure apiContent }
	}
}

// check holds body to a schema. The broker's own answers may have no member that it leaves out.
func (d apiDescription) check(t *testing.T, what string, content apiContent, body string) {
	t.Helper()
	for name, schema := range d.Components.Schemas {
		schema["additionalProperties"] = strings.HasPrefix(name, "Runtime") || strings.HasPrefix(name, "Tool")
	}
	whole := `{"allOf":[` + string(content.Content["application/json"].Schema) + `],"$defs":` +
		must.Encode(d.Components.Schemas) + `}`
	schema := must.Decode[*jsonschema.Schema](strings.ReplaceAll(whole, "#/components/schemas/", "#/$defs/"))
	if err := must.Get(schema.Resolve(nil)).Validate(must.Decode[any](body)); err != nil {
		t.Errorf("%s: %v\n%.1000s", what, err, body)
	}
}

func TestTheAPIDescriptionIsTrue(t *testing.T) {
	t.Parallel()
	daemon := testbed.NewDaemon(t, "NEXUS_AUTH_TOKEN="+testbed.APIToken)
	owner := daemon.WithToken(testbed.APIToken)
	committed := string(must.Get(os.ReadFile(filepath.Join(testbed.ModuleRoot(), "docs", "openapi.json"))))
	if daemon.Sh("nexusd openapi") != committed ||
		!reflect.DeepEqual(must.Decode[any](owner.Get("/v1/openapi.json").Body), must.Decode[any](committed)) {
		t.Fatal("docs/openapi.json is out of date; run: go run ./broker/cmd/nexusd openapi > docs/openapi.json")
	}
	d := must.Decode[apiDescription](committed)
	operations := map[string]apiOperation{}
	ids := map[string]bool{}
	for path, methods := range d.Paths {
		for method, op := range methods {
			operations[strings.ToUpper(method)+" "+path] = op
			ids[op.OperationID] = true
		}
	}
	check.Equal(t, "distinct ids", len(ids), len(operations))

	routes := registeredRoutes(t)
	unrouted := maps.Clone(operations)
	for _, plugin := range must.Decode[[]pluginhost.Info](daemon.Sh("nexusd plugin list --json")) {
		for _, route := range plugin.Routes {
			if callers := route.GetCallers(); slices.Contains(callers, "owner") || slices.Contains(callers, "member") {
				routes = append(routes, route.GetPattern())
			}
		}
	}
	for _, route := range routes {
		route = strings.ReplaceAll(route, "...}", "}")
		_, described := operations[route]
		if !described && route != "/v1/" && regexp.MustCompile(`^(\w+ )?/v1/`).MatchString(route) {
			t.Errorf("%s is not described; add it to api's ownRoutes, or in a plugin use sdk.AddOperation", route)
		}
		delete(unrouted, route)
	}
	check.Equal(t, "described, but no route", must.Encode(slices.Sorted(maps.Keys(unrouted))), "null")

	daemon.Pair("x")
	daemon.Start("agentlink run --allow-remote-manage --share .")
	daemon.AwaitOnline()
	fill := strings.NewReplacer("{plugin}", "vector", "{action}", "enable", "{tool}", "agentdock_context", "{key}",
		"KEY")
	try := func(route, body string) (succeeded bool) {
		method, path, _ := strings.Cut(regexp.MustCompile(`\{\w+\}`).ReplaceAllString(fill.Replace(route), "x"), " ")
		if body != "" {
			d.check(t, "the request of "+route, operations[route].RequestBody, body)
		}
		resp := owner.Do(method, path, body)
		if resp.Status >= http.StatusBadRequest {
			d.check(t, route, d.Components.Responses.Failure, resp.Body)
			return false
		}
		answer, described := operations[route].Responses[strconv.Itoa(resp.Status)]
		check.Equal(t, route+" has its status", described, true)
		if _, isJSON := answer.Content["application/json"]; isJSON {
			d.check(t, route, answer, resp.Body)
		}
		return true
	}
	tryAll := func(requests ...string) {
		for _, request := range requests {
			route, body, _ := strings.Cut(request, " < ")
			check.Equal(t, route+" succeeds", try(route, body), true)
		}
	}
	tryAll(
		`POST /v1/pairing-codes < {"trust":true}`,
		`POST /v1/tokens < {"name":"x","nodes":["x"],"expires_at":"2100-01-01T00:00:00Z"}`,
		`POST /v1/nodes/pair < `+
			testbed.PairRequest(must.Decode[struct{ Code string }](daemon.Sh("nexusd pair --json")).Code, "y"),
		`PATCH /v1/tokens/{token} < {"all_nodes":true,"read_only":true}`,
		`PATCH /v1/nodes/{node} < {"add_tags":["lab"]}`,
		`POST /v1/nodes/{node}/mcp < {"name":"x","command":"true","enabled":false}`,
		`PUT /v1/nodes/{node}/mcp/{server}/env/{key} < {"value":"v"}`, `POST /v1/tools/{tool}/call < {}`,
		`PATCH /v1/tools/{tool} < {"featured":true}`, `GET /v1/tools/preview/{credential}`,
		`POST /v1/doctor < {"wait_ms":60000}`,
		`POST /v1/plugins/{plugin}/{action}`,
		`PATCH /v1/plugins/{plugin}/settings < {"model":"m"}`, `POST /v1/vector/test`,
		`POST /v1/recall/import < {"files":[{"path":"recall/a.md","content":"IyBB"}]}`,
		`POST /v1/recall/export < {"after":""}`,
		`POST /v1/recall/purge < {"path":"recall/a.md"}`,
		`POST /v1/notes/import < {"path":"notes/a.md","content":"IyBB"}`,
		`POST /v1/notes/identity`, `POST /v1/notes/export`, `POST /v1/evolution/test`,
		`POST /v1/notify/receivers < {"name":"x","webhook":"`+mock.NewReceiver(t).URL+`","events":["disk.low"]}`,
		`POST /v1/notify/receivers/{receiver}/test`,
		`POST /v1/agents < {"name":"bot"}`, `POST /v1/agents < {"name":"peer"}`,
		`PUT /v1/vault/{name} < {"value":"v"}`, `POST /v1/chat/threads < {"name":"x","agents":["bot","peer"]}`,
		`POST /v1/chat/messages < {"thread":"x","text":"hello"}`, `POST /v1/chat/threads/{thread}/read < {"through":1}`,
	)
	read := 0
	for route := range operations {
		if strings.HasPrefix(route, "GET ") && try(route, "") {
			read++
		}
	}
	check.Equal(t, "most reads succeed", read >= 15, true)
	tryAll(`DELETE /v1/notify/receivers/{receiver}`)
	tryAll(`DELETE /v1/nodes/{node}/mcp/{server}`, `DELETE /v1/tokens/{token}`, `DELETE /v1/nodes/{node}`)
}
