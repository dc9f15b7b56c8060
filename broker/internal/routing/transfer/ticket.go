package transfer

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"net/url"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/internal/wire"
)

// The routes of links. They end in the file's name, for curl -O and for the person who gets one.
const (
	DownloadPattern = "GET " + downloadPrefix + "{ticket}/{name}"
	// UploadPattern takes GET, HEAD and PUT, and explains that to a POST.
	UploadPattern = uploadPrefix + "{ticket}/{name}"

	downloadPrefix = "/artifacts/"
	uploadPrefix   = "/artifacts/upload/"
)

// ticket is all that a link says. The broker stores nothing about it. That of an upload has no size,
// digest or mimeType: the node knows what it expects.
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

var ticketEncoding = base64.RawURLEncoding

func (t ticket) at(offset int64) wire.FileRead {
	return wire.FileRead{ID: t.fileID, Size: t.size, Offset: offset}
}

// path returns the signed path of a download link.
func (t ticket) path(key []byte) string {
	body := binary.BigEndian.AppendUint64(nil, uint64(t.size))
	body = binary.BigEndian.AppendUint64(body, uint64(t.expires.Unix()))
	body = append(body, t.digest[:]...)
	body = append(body,
		strings.Join([]string{t.nodeID, t.fileID, t.holderID, t.mimeType, t.tool, t.server}, separator)...)
	return downloadPrefix + seal(key, body, t.name) + "/" + url.PathEscape(t.name)
}

func seal(key, body []byte, name string) string {
	signature := keyring.Sign(key, ticketEncoding.EncodeToString(body)+"/"+name)[:signatureSize]
	return ticketEncoding.EncodeToString(append(signature, body...))
}

// unseal accepts only the very text that seal wrote.
func unseal(key []byte, text, name string) (body []byte, ok bool) {
	sealed, err := ticketEncoding.DecodeString(text)
	if err != nil || len(sealed) < signatureSize {
		return nil, false
	}
	body = sealed[signatureSize:]
	return body, hmac.Equal([]byte(seal(key, body, name)), []byte(text))
}

func openTicket(key []byte, text, name string) (ticket, bool) {
	body, ok := unseal(key, text, name)
	if !ok || len(body) < fixedSize {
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

// uploadPath returns the signed path of an upload link. Its key is not that of downloads.
func (t ticket) uploadPath(key []byte) string {
	body := binary.BigEndian.AppendUint64(nil, uint64(t.expires.Unix()))
	body = append(body, strings.Join([]string{t.nodeID, t.fileID, t.holderID}, separator)...)
	return uploadPrefix + seal(key, body, t.name) + "/" + url.PathEscape(t.name)
}

func openUploadTicket(key []byte, text, name string) (ticket, bool) {
	body, ok := unseal(key, text, name)
	if !ok {
		return ticket{}, false
	}
	fields := strings.SplitN(string(body[8:]), separator, 3)
	return ticket{
		expires: time.Unix(int64(binary.BigEndian.Uint64(body)), 0), nodeID: fields[0], fileID: fields[1],
		holderID: fields[2], name: name, tool: wire.UploadTool, server: wire.BuiltinServer,
	}, true
}

// allowedTo reports whether the holder may still use the node, and the tool by which it got the link.
func (t ticket) allowedTo(holder *authn.Principal, node *fleet.Node) bool {
	scope, judged := holder.Scope(), node.Authz()
	if t.tool == "" {
		return scope.AllowsNode(judged)
	}
	return scope.AllowsOnNode(judged, node.Offer().FindOriginal(t.server, t.tool))
}
