package transfer

import (
	"net/url"
	"path"
	"strings"

	"github.com/nexusd/nexusd/internal/fault"
)

// LinkPath returns the path of the link in a tool's result, for a client that reaches the broker in its own way.
// A node can put any URL there, so this refuses one that would lead the owner's request to another route.
func LinkPath(link string) (string, error) {
	parsed, err := url.Parse(link)
	if err != nil || !strings.HasPrefix(parsed.EscapedPath(), downloadPrefix) ||
		path.Clean(parsed.Path) != parsed.Path {
		return "", fault.New(fault.InvalidResult, "The node's answer has no link of this broker.")
	}
	return parsed.EscapedPath(), nil
}
