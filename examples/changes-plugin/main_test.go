package main

import (
	"context"
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestChangesAreNoticedAndListed(t *testing.T) {
	host := sdktest.New(t, newPlugin())
	contents := make(chan string, 1)
	host.AddNode(sdktest.Node{Name: "nas", Tools: map[string]sdktest.NodeTool{"read_file": {
		Run: func(context.Context, json.RawMessage) sdk.Result {
			return sdk.Result{Structured: json.RawMessage(`{"content":"` + <-contents + `"}`)}
		},
	}}})
	if _, err := host.Configure("changes", map[string]any{"keep": 2}); err != nil {
		t.Fatal(err)
	}
	for _, step := range [][2]string{{"a", "true"}, {"a", "false"}, {"b", "true"}, {"c", "true"}} {
		contents <- step[0]
		result, err := host.Call(sdktest.Owner, "file_changed", file{Node: "nas", Path: "notes.txt"})
		if err != nil || !strings.Contains(result.Text(), `"changed":`+step[1]) {
			t.Fatalf("%v: %s, %v", step, result.Text(), err)
		}
	}

	request, _ := http.NewRequest(http.MethodGet, host.URL+"/v1/changes", nil)
	request.Header.Set("Authorization", "Bearer "+sdktest.OwnerToken)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	var histories []history
	err = json.NewDecoder(response.Body).Decode(&histories)
	if err != nil || len(histories) != 1 || len(histories[0].Changes) != 2 {
		t.Fatalf("%+v, %v", histories, err)
	}
}
