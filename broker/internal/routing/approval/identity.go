package approval

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"hash"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/nexusd/nexusd/internal/mcp"
)

// maxMeta is the largest _meta that an allowance keeps. A larger one must be repeated.
const maxMeta = 16 << 10

type digest = [sha256.Size]byte

// target is one credential's use of one tool on one node.
type target struct {
	whoID, nodeID, server, tool string
	runtime                     bool
	// demands keeps an allowance from covering a call that a guard has held for another reason.
	demands string
}

// identity is equal for identical calls.
type identity struct {
	target
	arguments, params, state digest
	coversMeta               bool
}

// identify leaves _meta out of the identity and returns it, since clients put a new id or trace there in each attempt.
func identify(c *Call) (id identity, meta mcp.Raw) {
	id.target = target{c.WhoID, c.NodeID, c.Server, c.Tool, c.Runtime, fmt.Sprintf("%q", c.Demands)}
	id.arguments, id.state = digestOf(c.Arguments), digestOf(c.State)
	params, err := mcp.ParseObject(c.Extra)
	meta = params.Take("_meta")
	if len(meta) > maxMeta || err != nil && len(c.Extra) > 0 {
		id.params, id.coversMeta = digestOf(c.Extra), true
		return id, nil
	}
	id.params = digestOf(params.JSON())
	return id, bytes.Clone(meta)
}

// digestOf is equal for all spellings of a JSON value. RFC 8785 would not do: it rounds numbers, so that two 64-bit ids
// can become one.
func digestOf(raw mcp.Raw) digest {
	h := sha256.New()
	if hashValue(h, jsontext.NewDecoder(bytes.NewBuffer(raw), jsontext.AllowDuplicateNames(true))) != nil {
		h.Reset() // such as half of a surrogate pair, which counts as it is spelt
		h.Write([]byte("!"))
		h.Write(raw)
	}
	return digest(h.Sum(nil))
}

func hashValue(h hash.Hash, in *jsontext.Decoder) error {
	token, err := in.ReadToken()
	if err != nil {
		return err
	}
	switch kind := token.Kind(); kind {
	case '{':
		return hashMembers(h, in)
	case '[':
		h.Write([]byte("["))
		for in.PeekKind() != ']' {
			if err := hashValue(h, in); err != nil {
				return err
			}
		}
		h.Write([]byte("]"))
		_, err = in.ReadToken()
	case '0':
		fmt.Fprintf(h, "#%s;", exactNumber(token.String()))
	default:
		text := token.String()
		fmt.Fprintf(h, "%c%d:%s", byte(kind), len(text), text)
	}
	return err
}

// hashMembers ignores the order of members, except among those that a decoder may take for the same one: there the
// order says which wins.
func hashMembers(h hash.Hash, in *jsontext.Decoder) error {
	type member struct {
		folded string
		sum    digest
	}
	var members []member
	inner := sha256.New()
	for in.PeekKind() != '}' {
		token, err := in.ReadToken()
		if err != nil {
			return err
		}
		name := token.String()
		inner.Reset()
		fmt.Fprintf(inner, "%d:%s", len(name), name)
		if err := hashValue(inner, in); err != nil {
			return err
		}
		members = append(members, member{strings.Map(fold, name), digest(inner.Sum(nil))})
	}
	slices.SortStableFunc(members, func(a, b member) int { return strings.Compare(a.folded, b.folded) })
	fmt.Fprintf(h, "{%d:", len(members))
	for _, m := range members {
		h.Write(m.sum[:])
	}
	_, err := in.ReadToken()
	return err
}

// fold drops what many decoders ignore in a name: letter case and separators.
func fold(r rune) rune {
	if r == '_' || r == '-' {
		return -1
	}
	return unicode.ToUpper(unicode.ToLower(r))
}

// exactNumber writes a JSON number as its significant digits and an exponent.
func exactNumber(text string) string {
	mantissa, power, hasPower := strings.Cut(strings.ToLower(text), "e")
	exponent, err := strconv.ParseInt(power, 10, 32)
	if hasPower && err != nil {
		return text
	}
	mantissa, negative := strings.CutPrefix(mantissa, "-")
	whole, fraction, _ := strings.Cut(mantissa, ".")
	digits := strings.TrimLeft(whole+fraction, "0")
	significant := strings.TrimRight(digits, "0")
	if significant == "" {
		return "0"
	}
	if negative {
		digits, significant = "-"+digits, "-"+significant
	}
	return fmt.Sprintf("%se%d", significant, exponent+int64(len(digits)-len(significant)-len(fraction)))
}
