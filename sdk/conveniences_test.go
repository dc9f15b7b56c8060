package sdk_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

type order struct {
	Action string   `json:"action"`
	Kind   string   `json:"kind,omitempty"`
	Tags   []string `json:"tags,omitempty"`
}

func TestOnlyALenientToolTidiesItsArguments(t *testing.T) {
	p := sdk.New("shop")
	for name, lenient := range map[string]bool{"lenient": true, "strict": false} {
		tool := sdk.Tool{
			Name: name, ReadOnly: true, Lenient: lenient,
			Choices: map[string][]string{"action": {"buy"}, "kind": {"big"}},
		}
		sdk.AddTool(p, tool, func(_ context.Context, in order) (order, error) { return in, nil })
	}
	host := sdktest.New(t, p)
	untidy := map[string]any{"action": " BUY ", "kind": "", "tags": nil, "colour": "red"}
	result, err := host.Call(sdktest.Owner, "lenient", untidy)
	want := "{\"action\":\"buy\"}\nThese arguments are unknown, and were ignored: colour."
	if err != nil || result.Text() != want {
		t.Fatal(result.Text(), err)
	}
	for tool, arguments := range map[string]map[string]any{"strict": untidy, "lenient": {"action": "sell"}} {
		if _, err := host.Call(sdktest.Owner, tool, arguments); sdk.Code(err) != sdk.InvalidArgument {
			t.Fatal(tool, err)
		}
	}
}

func TestGetManyKeepsOrderAcrossPages(t *testing.T) {
	p := sdk.New("many")
	sdk.AddTool(p, sdk.Tool{Name: "sizes"}, func(ctx context.Context, _ struct{}) (sizes string, err error) {
		_, err = sdk.Apply(ctx, sdk.Put("big", bytes.Repeat([]byte("x"), 2<<20)), sdk.PutSealed("small", []byte("x")))
		if err != nil {
			return "", err
		}
		for entry, err := range sdk.GetMany(ctx, strings.Fields("small big big absent small")...) {
			sizes += fmt.Sprintln(entry.Key, len(entry.Value), entry.Version, err)
		}
		return sizes, nil
	})
	result, err := sdktest.New(t, p).Call(sdktest.Owner, "sizes", nil)
	want := "small 1 1 <nil>\nbig 2097152 1 <nil>\nbig 2097152 1 <nil>\nabsent 0 0 <nil>\nsmall 1 1 <nil>\n"
	if err != nil || result.Text() != want {
		t.Fatal(result.Text(), err)
	}
}

func TestJSONRoutesAnswerAsTheBrokerDoes(t *testing.T) {
	p := sdk.New("shop")
	p.Handle("POST /shop", sdk.JSON(func(_ context.Context, in order) (order, error) {
		if in.Action == "" {
			return in, sdk.Errorf(sdk.NotFound, "No order.")
		}
		return in, nil
	}), sdk.Public)
	host := sdktest.New(t, p)
	for body, want := range map[string]string{
		`{"action":"buy"}`: `200 {"action":"buy"}`,
		"":                 `404 {"error":{"code":"NOT_FOUND","message":"No order."},"ok":false}`,
		"{":                `400 {"error":{"code":"INVALID_ARGUMENT"`,
	} {
		response, err := http.Post(host.URL+"/shop", "application/json", strings.NewReader(body))
		if err != nil {
			t.Fatal(err)
		}
		answer, err := io.ReadAll(response.Body)
		got := fmt.Sprintf("%d %s", response.StatusCode, answer)
		if err != nil || response.Body.Close() != nil || !strings.HasPrefix(got, want) {
			t.Fatal(got, err)
		}
	}
}
