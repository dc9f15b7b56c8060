package transfer

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"mime"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	maxLinkTTL   = 7 * 24 * time.Hour
	maxName      = 1024
	maxMIME      = 128
	fallbackMIME = "application/octet-stream"
)

var fileIDPattern = lazyregexp.New(`^[\w.-]{1,128}$`)

// AddLink gives a result that describes a published file the URL of that file, if the node's link
// can serve it, and one of file_upload the URL that takes the file. Other results stay as they are.
func (s *Service) AddLink(
	ctx context.Context, holder *authn.Principal, node *fleet.Node, tool *catalog.Tool, result *mcp.Object,
) {
	if tool.Original == wire.UploadTool && tool.Server == wire.BuiltinServer && s.addUploadLink(holder, node, result) {
		return
	}
	structured := result.Get("structuredContent")
	if !bytes.Contains(structured, []byte(`"artifact_id"`)) {
		return
	}
	described := mcp.AsObject(structured)
	t, ok := readDescription(described)
	if !ok {
		return
	}
	// An attached server can describe a file of its own, which agentlink does not
	// have. If the node cannot be asked just now, a link is better than none.
	if err := node.Link.ReadFile(ctx, t.at(0), nil, false); err != nil && !fault.Is(err, fault.NodeOffline) {
		return
	}
	t.nodeID, t.holderID = node.ID, holder.ID
	t.server, t.tool = tool.Server, tool.Original
	link := s.opts.PublicURL + t.path(s.opts.Key)
	described.Set("url", mcp.Quote(link))
	described.Set("download_via", mcp.Quote("nexusd"))
	result.Set("structuredContent", described.JSON())

	// Many clients show the model only the text.
	content := result.Array("content")
	if i := slices.IndexFunc(content, func(block mcp.Raw) bool {
		return mcp.AsObject(mcp.Raw(mcp.AsObject(block).Text("text"))).Text("artifact_id") == t.fileID
	}); i >= 0 {
		content[i] = mcp.TextBlock(string(described.JSON()))
	} else {
		content = append(content, mcp.TextBlock("Download: "+link))
	}
	result.Set("content", mcp.Array(content))
}

func (s *Service) addUploadLink(holder *authn.Principal, node *fleet.Node, result *mcp.Object) bool {
	described := result.Object("structuredContent")
	t := ticket{nodeID: node.ID, holderID: holder.ID, fileID: described.Text("upload_id")}
	expires, err := time.Parse(time.RFC3339, described.Text("expires_at"))
	if _, writes := node.Link.(fleet.FileWriter); !writes || err != nil ||
		len(t.fileID) != wire.UploadIDSize || !fileIDPattern.MatchString(t.fileID) {
		return false
	}
	t.expires = limitExpiry(expires)
	path := described.Text("path")
	t.name = linkName(path[strings.LastIndexAny(path, `/\`)+1:])
	described.Set("url", mcp.Quote(s.opts.PublicURL+t.uploadPath(s.uploadKey)))
	result.Set("structuredContent", described.JSON())
	result.Set("content", mcp.Array([]mcp.Raw{mcp.TextBlock(string(described.JSON()))}))
	return true
}

func limitExpiry(expires time.Time) time.Time {
	return time.Now().Add(min(time.Until(expires)+time.Millisecond, maxLinkTTL))
}

// linkName makes a name one step of a URL. One that is a path could lead a careless client out of its folder.
func linkName(name string) string {
	if name == "" || name == "." || name == ".." || len(name) > maxName {
		return "file"
	}
	return strings.ReplaceAll(name, "/", "_")
}

func readDescription(described mcp.Object) (ticket, bool) {
	t := ticket{fileID: described.Text("artifact_id"), name: described.Text("filename"), mimeType: fallbackMIME}
	digest, digestErr := hex.DecodeString(described.Text("sha256"))
	size, sizeErr := strconv.ParseInt(string(described.Get("size_bytes")), 10, 64)
	expires, timeErr := time.Parse(time.RFC3339, described.Text("expires_at"))
	if digestErr != nil || sizeErr != nil || timeErr != nil || len(digest) != sha256.Size || size < 0 ||
		!expires.After(time.Now()) || !fileIDPattern.MatchString(t.fileID) || t.name == "" || len(t.name) > maxName {
		return t, false
	}
	t.size, t.digest = size, [sha256.Size]byte(digest)
	t.expires, t.name = limitExpiry(expires), linkName(t.name)
	if kind, _, err := mime.ParseMediaType(described.Text("mime_type")); err == nil && len(kind) <= maxMIME {
		t.mimeType = kind
	}
	return t, true
}

// splitLink returns the ticket and the name in one of this broker's links. For another URL they open no ticket.
func (s *Service) splitLink(link, prefix string) (ticket, name string) {
	path, _ := strings.CutPrefix(link, s.opts.PublicURL+prefix)
	ticket, name, _ = strings.Cut(path, "/")
	name, _ = url.PathUnescape(name)
	return ticket, name
}

// openLink returns the ticket of a download link or of an upload link.
func (s *Service) openLink(link string) (ticket, bool) {
	text, name := s.splitLink(link, downloadPrefix)
	if t, ok := openTicket(s.opts.Key, text, name); ok {
		return t, true
	}
	text, name = s.splitLink(link, uploadPrefix)
	return openUploadTicket(s.uploadKey, text, name)
}

// Gave reports whether this broker made a link for holder, about a file on node. A URL in a result may be the node's
// own, or any link that the node has seen.
func (s *Service) Gave(link string, holder *authn.Principal, node *fleet.Node) bool {
	t, ok := s.openLink(link)
	return ok && t.holderID == holder.ID && t.nodeID == node.ID
}
