// Package transfer signs links to the files that nodes publish, and streams those files through without storing them.
package transfer

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"mime"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// Pattern is the route of a link. It ends in the file's name, for curl -O.
const Pattern = "GET /artifacts/{ticket}/{name}"

// ticket is all that a link says. Nothing about it is stored.
type ticket struct {
	size     int64
	expires  time.Time
	digest   [sha256.Size]byte
	nodeID   string
	fileID   string
	holderID string // the principal that obtained it
	mimeType string
	name     string
	// tool is the one that described the file, as its server names it. Links that the first release signed lack both.
	tool, server string
}

const (
	fixedSize     = 8 + 8 + sha256.Size
	signatureSize = 16
	separator     = "\x00"
)

var encoding = base64.RawURLEncoding

func (t ticket) at(offset int64) wire.FileRead {
	return wire.FileRead{ID: t.fileID, Size: t.size, Offset: offset}
}

// path returns the signed path of the link.
func (t ticket) path(key []byte) string {
	body := binary.BigEndian.AppendUint64(nil, uint64(t.size))
	body = binary.BigEndian.AppendUint64(body, uint64(t.expires.Unix()))
	body = append(body, t.digest[:]...)
	body = append(body,
		strings.Join([]string{t.nodeID, t.fileID, t.holderID, t.mimeType, t.tool, t.server}, separator)...)
	return "/artifacts/" + seal(key, body, t.name) + "/" + url.PathEscape(t.name)
}

func seal(key, body []byte, name string) string {
	signature := keyring.Sign(key, encoding.EncodeToString(body)+"/"+name)[:signatureSize]
	return encoding.EncodeToString(append(signature, body...))
}

// openTicket accepts only the very text that path wrote.
func openTicket(key []byte, text, name string) (ticket, bool) {
	sealed, err := encoding.DecodeString(text)
	if err != nil || len(sealed) < signatureSize+fixedSize {
		return ticket{}, false
	}
	body := sealed[signatureSize:]
	if !hmac.Equal([]byte(seal(key, body, name)), []byte(text)) {
		return ticket{}, false
	}
	fields := append(strings.SplitN(string(body[fixedSize:]), separator, 6), "", "")
	return ticket{
		size:    int64(binary.BigEndian.Uint64(body)),
		expires: time.Unix(int64(binary.BigEndian.Uint64(body[8:])), 0),
		digest:  [sha256.Size]byte(body[16:fixedSize]),
		nodeID:  fields[0], fileID: fields[1], holderID: fields[2], mimeType: fields[3], name: name,
		tool: fields[4], server: fields[5],
	}, true
}

const (
	maxLinkTTL   = 7 * 24 * time.Hour
	maxName      = 1024
	maxMIME      = 128
	fallbackMIME = "application/octet-stream"
)

var fileIDPattern = regexp.MustCompile(`^[\w.-]{1,128}$`)

// AddLink gives a result that describes a published file the URL of that file,
// if the node's link can serve it. Other results stay as they are.
func (s *Service) AddLink(
	ctx context.Context, holder *authn.Principal, node *fleet.Node, tool *catalog.Tool, result *mcp.Object,
) {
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

// allowedTo reports whether the holder may still use the node, and the tool by which it got the link.
func (t ticket) allowedTo(holder *authn.Principal, node *fleet.Node) bool {
	scope, tags := holder.Scope(), node.Record().Tags
	if t.tool == "" {
		return scope.AllowsNode(node.ID, tags)
	}
	return scope.AllowsOnNode(node.ID, tags, node.Offer().FindOriginal(t.server, t.tool))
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
	t.expires = time.Now().Add(min(time.Until(expires)+time.Millisecond, maxLinkTTL))
	// A name that is a path could lead a careless client out of its folder.
	t.name = strings.ReplaceAll(t.name, "/", "_")
	if t.name == "." || t.name == ".." {
		t.name = "file"
	}
	if kind, _, err := mime.ParseMediaType(described.Text("mime_type")); err == nil && len(kind) <= maxMIME {
		t.mimeType = kind
	}
	return t, true
}
