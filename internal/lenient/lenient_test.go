package lenient

import (
	"math/rand/v2"
	"testing"

	"github.com/nexusd/nexusd/internal/mcp"
)

var schema = Compile(mcp.Raw(`{"type":"object","properties":{
	"count":{"type":"integer"},"sure":{"type":["null","boolean"]},"text":{"type":"string"},"any":{},
	"either":{"type":["string","number"]},"open":{"type":"object"},"sessionId":{"type":"string"},
	"names":{"type":"array","items":{"type":"string"}},
	"sizes":{"type":"object","additionalProperties":{"type":"number"}},
	"rows":{"type":"array","items":{"type":"object","properties":{"n":{"type":"number"}}}}}}`))

func read(arguments string) string {
	return string(schema.Read(mcp.AsObject(mcp.Raw(arguments)), 4).JSON())
}

func TestAStringIsTakenOnlyWhereTheSchemaLeavesOneReading(t *testing.T) {
	for sent, want := range map[string]string{
		`{"count":" 9007199254740993 ","sure":"false"}`:     `{"count":9007199254740993,"sure":false}`,
		`{"names":"[\"1\",\n\"true\"]"}`:                    `{"names":["1", "true"]}`,
		`{"open":"{\"n\":\"1\",\"chatInput\":1}"}`:          `{"open":{"n":"1","chatInput":1}}`,
		`{"count":-50.00,"sure":"True"}`:                    `{"count":-50,"sure":true}`,
		`{"count":"5.0","sure":"False"}`:                    `{"count":5,"sure":false}`,
		`{"sizes":{"a":"1.5"}}`:                             `{"sizes":{"a":1.5}}`,
		`{"toolCallId":1,"sessionId":"s","chatInput":"hi"}`: `{"sessionId":"s"}`,
	} {
		if got := read(sent); got != want {
			t.Errorf("%s became %s", sent, got)
		}
	}
	for _, kept := range []string{
		`{"text":"5","any":"5","either":"5","unknown":"5"}`, `{"count":"5 6"}`, `{"count":""}`, `{"count":"true"}`,
		`{"count":"null"}`, `{"sure":"yes"}`, `{"count":"True"}`, `{"sure":"1"}`, `{"names":"n"}`, `{"open":"{"}`,
		`{"count":5.01}`, `{"sizes":{"a":1.0}}`, `{"text":"True"}`, `{"open":"{\"too\":[[[\"deep\"]]]}"}`,
	} {
		if got := read(kept); got != kept {
			t.Errorf("%s became %s", kept, got)
		}
	}
}

func TestOnlyAStringThatHoldsAnObjectStandsForTheArguments(t *testing.T) {
	if got := string(Arguments(mcp.Raw(`" {\"a\":\n[1]}"`), 2)); got != `{"a": [1]}` {
		t.Errorf("got %s", got)
	}
	for _, kept := range []string{``, `null`, `{}`, `""`, `"[]"`, `"null"`, `"{"`, `"{}{}"`, `"{\"a\":[[]]}"`} {
		if got := string(Arguments(mcp.Raw(kept), 2)); got != kept {
			t.Errorf("%s became %s", kept, got)
		}
	}
}

func TestQuotingAnyLevelsChangesNothing(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	maybeQuoted := func(value string) string {
		if random.IntN(2) == 0 {
			return value
		}
		return string(mcp.Quote(value))
	}
	for range 200 {
		row := maybeQuoted(`{"n":` + maybeQuoted("1") + `}`)
		sent := `{"rows":` + maybeQuoted(`[`+row+`,`+maybeQuoted(`{}`)+`]`) + `,"sure":` + maybeQuoted("true") + `}`
		if got := read(sent); got != `{"rows":[{"n":1},{}],"sure":true}` {
			t.Fatalf("%s became %s", sent, got)
		}
	}
}

func TestWellFormedArgumentsCostNoAllocation(t *testing.T) {
	args := mcp.AsObject(mcp.Raw(`{"count":5,"text":"a","names":["a","b"],"open":{"a":1}}`))
	if allocations := testing.AllocsPerRun(10, func() { schema.Read(args, 4) }); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}
