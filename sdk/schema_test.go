package sdk_test

import (
	"context"
	"encoding/json"
	"math/big"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

type folder struct {
	Name    string   `json:"name"`
	Folders []folder `json:"folders"`
}

type chain struct {
	Next *chain `json:"next"`
}

type everyday struct {
	Address netip.Addr       `json:"address"`
	When    time.Time        `json:"when"`
	Number  json.Number      `json:"number"`
	Big     big.Int          `json:"big"`
	Raw     json.RawMessage  `json:"raw"`
	Maybe   *json.RawMessage `json:"maybe"`
	Data    []byte           `json:"data"`
	ByPort  map[int]string   `json:"by_port"`
	Folder  folder           `json:"folder"`
	Chain   *chain           `json:"chain"`
}

func TestSchemasFitWhatJSONMakesOfAType(t *testing.T) {
	const value = `{"address":"192.0.2.1","when":"2026-01-02T03:04:05Z","number":1.50,` +
		`"big":12345678901234567890,"raw":{"a":[1]},"maybe":2,` +
		`"data":"aGk=","by_port":{"80":"web"},"folder":{"name":"a","folders":[{"name":"b","folders":null}]},` +
		`"chain":{"next":{"next":null}}}`
	p := sdk.New("types")
	sdk.AddTool(p, sdk.Tool{Name: "same"}, func(_ context.Context, in everyday) (everyday, error) { return in, nil })
	host := sdktest.New(t, p)
	result, err := host.Call(sdktest.Owner, "same", json.RawMessage(value))
	if err != nil || string(result.Structured) != value {
		t.Fatal(result.Text(), err)
	}
	_, err = host.Call(sdktest.Owner, "same", json.RawMessage(strings.Replace(value, `"name":"a",`, "", 1)))
	if sdk.Code(err) != sdk.InvalidArgument {
		t.Errorf("a folder without a name: %v", err)
	}

	manifest, _ := p.Service(nil, nil).Describe(t.Context(), nil)
	var definition struct{ OutputSchema jsonschema.Schema }
	if err := json.Unmarshal(manifest.GetTools()[0].GetDefinitionJson(), &definition); err != nil {
		t.Fatal(err)
	}
	schema, err := definition.OutputSchema.Resolve(nil)
	if err != nil || len(definition.OutputSchema.Properties) != 10 {
		t.Fatal(definition, err)
	}
	empty, _ := json.Marshal(&everyday{})
	for _, output := range [][]byte{result.Structured, empty} {
		var generic any
		if err := json.Unmarshal(output, &generic); err != nil {
			t.Fatal(err)
		}
		if err := schema.Validate(generic); err != nil {
			t.Errorf("%s: %v", output, err)
		}
	}
}

func TestASecretIsHiddenAtAnyDepth(t *testing.T) {
	type provider struct {
		Key string `json:"key" secret:"true"`
	}
	type settings struct {
		One    provider               `json:"one"`
		Many   map[string][]*provider `json:"many"`
		Folder folder                 `json:"folder"`
	}
	p := sdk.New("secrets")
	sdk.AddSettings(p, settings{One: provider{"hidden default"}, Folder: folder{Name: "shown"}})
	host := sdktest.New(t, p)
	values, err := host.Configure("secrets", map[string]any{"many": map[string][]provider{"a": {{"hidden value"}}}})
	if err != nil {
		t.Fatal(err)
	}
	shown, _ := json.Marshal(values)
	if strings.Contains(string(shown), "hidden") || !strings.Contains(string(shown), "shown") {
		t.Errorf("%s", shown)
	}
}
