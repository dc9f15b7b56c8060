package must

import (
	"encoding/json"
	"fmt"
)

func Do(err error) {
	if err != nil {
		panic(err)
	}
}

func Get[T any](v T, err error) T {
	Do(err)
	return v
}

func Decode[T any](data string) T {
	var v T
	if err := json.Unmarshal([]byte(data), &v); err != nil {
		panic(fmt.Sprintf("%v in: %.1000s", err, data))
	}
	return v
}

func Encode(v any) string { return string(Get(json.Marshal(v))) }
