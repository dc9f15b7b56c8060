// Command hello-plugin is the smallest Nexusd plugin.
package main

import (
	"context"

	"github.com/nexusd/nexusd/sdk"
)

type input struct {
	Name string `json:"name" jsonschema:"whom to greet"`
}

type output struct {
	Greeting string `json:"greeting"`
}

func main() {
	p := sdk.New("hello")
	sdk.AddTool(p, sdk.Tool{Name: "hello", Description: "Greet someone.", ReadOnly: true},
		func(_ context.Context, in input) (output, error) {
			return output{Greeting: "Hello, " + in.Name + "!"}, nil
		})
	p.Serve()
}
