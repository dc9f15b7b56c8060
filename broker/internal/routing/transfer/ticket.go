// Package transfer signs links to the files that nodes publish, and streams
// those files through without storing them.
package transfer

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"net/url"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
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
	// tool is the one that described the file, as its server names it. Links of the first release lack both.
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
	signature := store.Sign(key, encoding.EncodeToString(body)+"/"+name)[:signatureSize]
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
