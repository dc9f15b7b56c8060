package filecopy

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/home"
)

// location is a path on a node, or on this machine if node is empty.
type location struct {
	node, nodeID, path string
	// system is the operating system whose rules the path follows.
	system string
}

// parseLocation follows scp: a colon ends a node's name, unless a slash comes before it or it is a drive's.
func parseLocation(system, text string) location {
	local := location{path: text, system: system}
	node, path, found := strings.Cut(text, ":")
	if !found || node == "" || strings.ContainsAny(node, local.separators()) || system == "windows" && hasDrive(text) {
		if rest, inHome := home.Cut(text); inHome {
			local.path = home.Expand("~") + rest // not cleaned, since a last "/" or "/." has a meaning
		}
		return local
	}
	return location{node: node, path: path}
}

func hasDrive(path string) bool {
	return len(path) >= 2 && path[1] == ':' && 'a' <= path[0]|0x20 && path[0]|0x20 <= 'z'
}

func (l location) String() string {
	if l.node == "" {
		return l.path
	}
	return l.node + ":" + l.path
}

func (l location) separators() string {
	if l.system == "windows" {
		return `/\`
	}
	return "/"
}

func (l location) endsInSeparator(path string) bool {
	return strings.TrimRight(path, l.separators()) != path
}

// name is the last step of the path, as it was written.
func (l location) name() string {
	path := strings.TrimRight(l.path, l.separators())
	if l.system == "windows" && hasDrive(path) {
		path = path[2:]
	}
	return path[strings.LastIndexAny(path, l.separators())+1:]
}

func (l location) isAbsolute() bool {
	startsAtRoot := strings.IndexAny(strings.TrimPrefix(l.path, "~"), l.separators()) == 0
	return startsAtRoot || l.path == "~" || l.system == "windows" && hasDrive(l.path)
}

// join leaves it to the node to clean the path. Every system takes a slash.
func join(dir, name string) string {
	if dir == "" || name == "" {
		return dir + name
	}
	return strings.TrimSuffix(dir, "/") + "/" + name
}

// copyName is the name that a source gets inside a target folder. "dir/." has none: its content is what is copied.
// A node's "~" and the like get the node's name, since a node must not choose where on this machine it is written.
func copyName(source location) string {
	switch name := source.name(); {
	case name == ".":
		return ""
	case source.node != "" && (name == "" || name == ".." || name == "~"):
		return source.node
	case name == "..":
		source.path, _ = filepath.Abs(source.path) // without a name, the target is the copy
		return source.name()
	default:
		return name
	}
}

func (c copier) findNode(ctx context.Context, l *location) error {
	if l.node == "" {
		return nil
	}
	node, err := api.GetNode.Call(ctx, c.Client, l.node)
	if fault.Is(err, fault.UnknownNode) || fault.Is(err, fault.NotFound) {
		return fmt.Errorf("%w For a local path with a colon, write .%c%s", err, os.PathSeparator, l)
	}
	l.nodeID, l.system = node.ID, node.OS
	// The name may become that of a local folder, which a remote broker must not make a hidden one, or one elsewhere.
	if filepath.IsLocal(node.Name) && !strings.ContainsAny(node.Name, `/\`) && node.Name[0] != '.' {
		l.node = node.Name
	}
	return err
}

// checkReached explains the failure of a call to a node that the user may list, as an admin may another's, but not use.
func (l location) checkReached(err error) error {
	if l.nodeID == "" || !fault.Is(err, fault.UnknownNode) || !strings.Contains(err.Error(), l.nodeID) {
		return nil
	}
	return fmt.Errorf("you cannot use the node %s: it is disabled, another user's or outside your reach", l.node)
}

// listing is what list_dir says of a folder.
type listing struct{ Shares []share }

type share struct {
	Path     string
	Writable bool
}

// list reports whether a node has a folder at path. Whatever else is wrong with the path, the transfer will say.
func (c copier) list(ctx context.Context, l location, path string) (folder listing, found bool) {
	err := c.call(ctx, "list_dir", map[string]any{"node_id": l.nodeID, "path": path, "max_entries": 1}, &folder)
	return folder, err == nil
}

// nodeTarget returns the path that a copy with this name gets on a node.
func (c copier) nodeTarget(ctx context.Context, to location, name string) (string, error) {
	path := to.path
	if first, found := c.list(ctx, to, ""); found {
		at := slices.IndexFunc(first.Shares, func(s share) bool { return s.Writable })
		if at < 0 {
			return "", fmt.Errorf("%s has no writable share; start its agentlink with --share-write DIR", to.node)
		}
		if !to.isAbsolute() { // list_dir would start at the first share, writable or not
			path = join(first.Shares[at].Path, path)
		}
	}
	if _, isFolder := c.list(ctx, to, path); !isFolder && !to.endsInSeparator(path) {
		return path, nil
	}
	if strings.ContainsAny(name, to.separators()) || !utf8.ValidString(name) { // JSON would turn it into another
		return "", fmt.Errorf("%s cannot have a file named %q; give the copy a name", to.node, name)
	}
	return join(path, name), nil
}
