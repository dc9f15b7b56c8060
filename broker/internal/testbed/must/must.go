// Package must turns errors into panics, for the steps of a test that are not what it tests.
package must

import (
	"encoding/json"
	"fmt"
)

// Do panics if there is an error.
func Do(err error) {
	if err != nil {
		panic(err)
	}
}

// Get returns v, or panics if there is an error.
func Get[T any](v T, err error) T {
	Do(err)
	return v
}

// Decode parses JSON.
func Decode[T any](data string) T {
	var v T
	if err := json.Unmarshal([]byte(data), &v); err != nil {
		panic(fmt.Sprintf("%v in: %.1000s", err, data))
	}
	return v
}

// Encode returns v as JSON.
func Encode(v any) string { return string(Get(json.Marshal(v))) }
