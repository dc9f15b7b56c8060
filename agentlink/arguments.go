package agentlink

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"

	"github.com/nexusd/nexusd/internal/lenient"
	"github.com/nexusd/nexusd/internal/mcp"
)

// readKnownArguments decodes a call's arguments, none of which is a list or an object, and refuses undeclared ones.
func readKnownArguments(input *lenient.Schema, call *Call, into any) error {
	arguments := input.Read(mcp.AsObject(call.Arguments), 1)
	if name, found := input.Unknown(arguments); found {
		return fmt.Errorf("this tool has no argument %.100q", name)
	}
	return decodeArguments(arguments.JSON(), into)
}

// decodeArguments names an argument of the wrong type, in the words of a schema.
func decodeArguments(arguments json.RawMessage, into any) error {
	err := json.Unmarshal(arguments, into)
	if typeErr, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		want := map[reflect.Kind]string{reflect.String: "a string", reflect.Bool: "true or false"}[typeErr.Type.Kind()]
		return fmt.Errorf("%s must be %s", strings.ToLower(typeErr.Field),
			cmp.Or(want, "a whole number within the limits of the tool's schema"))
	}
	return err
}
