package mcp

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// anyJSON draws a value with white space wherever JSON allows it, and says how deep it nests.
func anyJSON(t *rapid.T, kind, levels int) (text string, depth int) {
	space := func() string { return rapid.SampledFrom([]string{"", "", " ", "\n", "\r\n\t"}).Draw(t, "space") }
	if kind > 1 || levels == 0 {
		long := `"` + strings.Repeat("x", minUncopied) + `"`
		return rapid.SampledFrom([]string{"1", "-2.5e3", "null", `""`, `"a:\"[{\n"`, long}).Draw(t, "scalar"), 0
	}
	items := make([]string, rapid.IntRange(0, 3).Draw(t, "items"))
	for i := range items {
		value, inner := anyJSON(t, rapid.IntRange(0, 3).Draw(t, "kind"), levels-1)
		items[i], depth = space()+value+space(), max(depth, inner)
		if kind == 0 {
			name := rapid.SampledFrom([]string{`"content"`, `"a:"`}).Draw(t, "name")
			items[i] = space() + name + space() + ":" + items[i]
		}
	}
	return "{["[kind:kind+1] + strings.Join(items, ",") + "}]"[kind:kind+1], depth + 1
}

func TestAResultIsReadAndAnsweredAsAnyObjectIs(t *testing.T) {
	_ = flag.Set("rapid.seed", "1")
	rapid.Check(t, func(t *rapid.T) {
		text, depth := anyJSON(t, 0, 4)
		want, _ := ParseObject([]byte(text))
		data := []byte(text)
		got, err := ParseResult(data, depth)
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("got %.200s, %v", got, err)
		}
		if _, err := ParseResult(data, depth-1); depth > 1 && !errors.Is(err, ErrTooDeep) {
			t.Fatalf("a level under its depth, got %v", err)
		}
		cut := data[:rapid.IntRange(0, len(data)-1).Draw(t, "cut")]
		if _, err := ParseResult(cut, depth); err == nil {
			t.Fatalf("took the broken %.200s", cut)
		}
		answer := slices.Concat(Response(Raw("7"), got)...)
		if !bytes.Equal(answer, Message{ID: Raw("7"), Result: want.JSON()}.JSON()) || !json.Valid(answer) {
			t.Fatalf("the answer is %.200s", answer)
		}
		if string(data) != text {
			t.Fatal("the result was changed, though a job may share it")
		}
	})
}

func TestALargeResultIsNotCopiedIntoItsAnswer(t *testing.T) {
	large := Quote(strings.Repeat("x", minUncopied))
	parts := Response(Raw("1"), Object{{"a", Raw("1")}, {"content", large}, {"b", Raw("2")}})
	if len(parts) != 3 || &parts[1][0] != &large[0] {
		t.Errorf("the parts are %.40q", parts)
	}
}

func TestOnlyTheListsThatAreSplitHaveALimit(t *testing.T) {
	list := func(name string, length int) error {
		_, err := ParseResult([]byte(`{"`+name+`":[`+strings.Repeat("1,", length-1)+`{}]}`), 3)
		return err
	}
	if err := errors.Join(list("content", MaxElements), list("rows", MaxElements+1)); err != nil {
		t.Error(err)
	}
	if err := list("messages", MaxElements+1); !errors.Is(err, LongListError{"messages"}) {
		t.Errorf("got %v", err)
	}
}
