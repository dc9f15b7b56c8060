package mcp

import (
	"encoding/json"
	"testing"
)

// count adds the values below value to levels.
func count(value Raw, levels []int) {
	values, _ := ParseArray(value)
	for _, member := range AsObject(value) {
		values = append(values, member.Value)
	}
	if len(levels) == 0 {
		return
	}
	levels[0] += len(values)
	for _, inner := range values {
		count(inner, levels[1:])
	}
}

func FuzzWiderThan(f *testing.F) {
	for _, seed := range []string{`1`, `[]`, `[1,2,3]`, `{"a":[{},[1],"}"],"a":{"b":[[1,2],3]}}`, `[[],{}]`, `{"a":`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		WiderThan(data, 1, 1)
		if !json.Valid(data) {
			return
		}
		levels := make([]int, 3)
		count(data, levels)
		if WiderThan(data, levels...) {
			t.Fatalf("%s is wider than its own %v", data, levels)
		}
		for i := range levels {
			levels[i]--
			if levels[i] >= 0 && !WiderThan(data, levels...) {
				t.Fatalf("%s is not wider than %v", data, levels)
			}
			levels[i]++
		}
	})
}
