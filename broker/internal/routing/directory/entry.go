package directory

import (
	"slices"
	"strconv"
	"time"

	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	maxEntryDepth = 32
	maxArguments  = 256
)

var errMalformedEntry = fault.New(fault.InvalidResult, "Malformed entries of the server's list were left out.")

// Entry is a prompt, a resource or a template.
type Entry struct {
	// Key is its name, URI or template, as the server has it.
	Key  string
	JSON mcp.Raw
}

// parseEntry drops the optional members that are malformed, since a strict client would refuse the whole merged list.
// The entry does not alias raw.
func parseEntry(raw mcp.Raw, keyMember string) (_ Entry, ok bool) {
	members := mcp.AsObject(raw)
	key := members.Text(keyMember)
	if key == "" || bounds.DeeperThan(raw, maxEntryDepth) {
		return Entry{}, false
	}
	members = withoutMalformed(members)
	members.Set(keyMember, mcp.Quote(key))
	if members.Get("name") == nil {
		members.Set("name", mcp.Quote(key))
	}
	if members.Get("arguments") != nil {
		arguments, err := mcp.ParseArrayUpTo(members.Get("arguments"), maxArguments)
		if err != nil {
			return Entry{}, false
		}
		for i := range arguments {
			argument := withoutMalformed(mcp.AsObject(arguments[i]))
			if argument.Text("name") == "" {
				return Entry{}, false
			}
			arguments[i] = argument.JSON()
		}
		members.Set("arguments", mcp.Array(arguments))
	}
	return Entry{key, members.JSON()}, true
}

func withoutMalformed(members mcp.Object) mcp.Object { return slices.DeleteFunc(members, isMalformed) }

// isMalformed knows the members of entries, and of their arguments, annotations and icons.
func isMalformed(m mcp.Member) bool {
	switch m.Name {
	case "name", "title", "description", "mimeType", "src":
		return !isString(m.Value)
	case "required":
		return string(m.Value) != "true" && string(m.Value) != "false"
	case "size":
		_, err := strconv.ParseUint(string(m.Value), 10, 53)
		return err != nil
	case "priority":
		priority, err := strconv.ParseFloat(string(m.Value), 64)
		return err != nil || priority < 0 || priority > 1
	case "lastModified":
		_, err := time.Parse(time.RFC3339, mcp.Unquote(m.Value))
		return err != nil
	case "theme":
		return !isOneOf("light", "dark")(m.Value)
	case "audience":
		return !isArrayOf(m.Value, isOneOf("user", "assistant"))
	case "sizes":
		return !isArrayOf(m.Value, isString)
	case "icons":
		return !isArrayOf(m.Value, func(icon mcp.Raw) bool {
			return isWellFormed(icon) && mcp.AsObject(icon).Get("src") != nil
		})
	case "annotations":
		return !isWellFormed(m.Value)
	case "arguments":
		return mcp.Absent(m.Value)
	case "_meta":
		return mcp.Kind(m.Value) != '{'
	}
	return false
}

func isString(value mcp.Raw) bool { return mcp.Kind(value) == '"' }

func isOneOf(texts ...string) func(mcp.Raw) bool {
	return func(value mcp.Raw) bool { return slices.Contains(texts, mcp.Unquote(value)) }
}

func isWellFormed(object mcp.Raw) bool {
	members := mcp.AsObject(object)
	return members != nil && !slices.ContainsFunc(members, isMalformed)
}

func isArrayOf(array mcp.Raw, valid func(mcp.Raw) bool) bool {
	elements, err := mcp.ParseArray(array)
	return err == nil && !slices.ContainsFunc(elements, func(element mcp.Raw) bool { return !valid(element) })
}
