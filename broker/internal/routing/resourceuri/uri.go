// Package resourceuri writes the URIs of resources on /mcp, where each must name its node and server:
//
//	nexusd://NODE/SERVER/URI
//
// The server's own URI follows as it is, so that a client can expand a template and get another URI of this form.
package resourceuri

import (
	"crypto/hmac"
	"encoding/base64"
	"fmt"
	"net/url"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/internal/lazyregexp"
)

const (
	scheme = "nexusd://"
	// These options follow the server's name, each after a semicolon.
	optionBase64 = "base64"
	optionGrant  = "grant="

	signatureSize = 16
)

var encoding = base64.RawURLEncoding

// URI is a resource, or a template, of one server.
type URI struct {
	// Node is an id, which a rename does not change.
	Node, Server string
	// Original is what the server calls it.
	Original string
	// Grant lets one credential read it, whatever else that may read. It is usually empty.
	Grant string
}

const uriCharacters = `(?:[\w\-.~!$&'()*+,;=:@/?]|%[[:xdigit:]]{2})*`

var (
	// validTail matches what RFC 3986 allows from within a path to the end.
	validTail = lazyregexp.New(`^` + uriCharacters + `(?:#` + uriCharacters + `)?$`)
	// dotSegment matches what a client's URL parser would remove.
	dotSegment = lazyregexp.New(`(?i)(?:^|/)(?:\.|%2e){1,2}(?:$|[/?#])`)
)

// String returns a valid URI that no parser changes. An Original that would not be one is encoded.
func (u URI) String() string {
	if validTail.MatchString(u.Original) && !dotSegment.MatchString(u.Original) {
		return u.prefix() + "/" + u.Original
	}
	return u.prefix() + ";" + optionBase64 + "/" + encoding.EncodeToString([]byte(u.Original))
}

// Template is String for an Original that is an RFC 6570 template.
func (u URI) Template() string { return u.prefix() + "/" + u.Original }

func (u URI) prefix() string {
	prefix := scheme + u.Node + "/" + strings.ReplaceAll(url.QueryEscape(u.Server), "+", "%20")
	switch {
	case u.Grant != "":
		return prefix + ";" + optionGrant + u.Grant
	case u.Server == "." || u.Server == "..":
		return prefix + ";"
	}
	return prefix
}

// Parse undoes String and Template, also after the template has been expanded.
func Parse(text string) (u URI, ok bool) {
	rest, ok := strings.CutPrefix(text, scheme)
	parts := strings.SplitN(rest, "/", 3)
	if !ok || len(parts) < 3 {
		return URI{}, false
	}
	escaped, options, _ := strings.Cut(parts[1], ";")
	server, err := url.PathUnescape(escaped)
	if err != nil {
		return URI{}, false
	}
	u = URI{Node: parts[0], Server: server, Original: parts[2]}
	for option := range strings.SplitSeq(options, ";") {
		switch grant, isGrant := strings.CutPrefix(option, optionGrant); {
		case isGrant:
			u.Grant = grant
		case option == optionBase64:
			original, err := encoding.DecodeString(parts[2])
			if err != nil {
				return URI{}, false
			}
			u.Original = string(original)
		case option != "":
			return URI{}, false
		}
	}
	return u, u.Original != ""
}

// Granted returns u with the proof that a result of this tool gave it to this credential.
func (u URI) Granted(key []byte, credential, tool string) URI {
	signature := keyring.Sign(key, fmt.Sprintf("%q %q %q %q %q", credential, u.Node, u.Server, tool, u.Original))
	u.Grant = encoding.EncodeToString(append(signature[:signatureSize], tool...))
	return u
}

// GrantedBy returns the tool that gave u to this credential, if one did.
func (u URI) GrantedBy(key []byte, credential string) (tool string, ok bool) {
	grant, err := encoding.DecodeString(u.Grant)
	if err != nil || len(grant) < signatureSize {
		return "", false
	}
	tool = string(grant[signatureSize:])
	return tool, hmac.Equal([]byte(u.Granted(key, credential, tool).Grant), []byte(u.Grant))
}
