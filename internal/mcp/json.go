// Package mcp handles MCP messages as raw JSON, so that unknown fields, member
// order and big numbers pass through a relay unchanged.
package mcp

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
)

// Raw is one encoded JSON value.
type Raw = json.RawMessage

// Member is one name and value of an Object.
type Member struct {
	Name  string
	Value Raw
}

// Object is a JSON object whose values stay encoded and keep their order.
type Object []Member

// MaxMembers bounds an object that is split, each of whose members costs far more
// memory than its few bytes of JSON. Objects within values are not split.
const MaxMembers = 50_000

// MaxElements bounds an array that is split, for the same reason.
const MaxElements = 1 << 18

var (
	// ErrNotObject reports a JSON value of another kind.
	ErrNotObject = errors.New("not a JSON object")
	// ErrTooMany reports an object or array that is too long to be split.
	ErrTooMany = fmt.Errorf("more than %d members at its top level", MaxMembers)
)

// Real servers emit lone surrogates and repeated names; a relay passes them on.
var lenient = []jsontext.Options{jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)}

// scanner reads a byte slice in place: jsontext does not copy a bytes.Buffer.
type scanner struct {
	jsontext.Decoder
	source bytes.Buffer
}

var scanners = sync.Pool{New: func() any { return new(scanner) }}

func scan(data []byte) *scanner {
	s := scanners.Get().(*scanner)
	s.source = *bytes.NewBuffer(data)
	s.Reset(&s.source, lenient...)
	return s
}

func (s *scanner) release() {
	s.source = bytes.Buffer{}
	scanners.Put(s)
}

// value returns the next value as a slice of data, which the decoder may not alter.
func (s *scanner) value(data []byte) (Raw, error) {
	value, err := s.ReadValue()
	if err != nil {
		return nil, err
	}
	end := int(s.InputOffset())
	return data[end-len(value) : end : end], nil
}

// finish reads the closing bracket and demands that nothing follows it.
func (s *scanner) finish(data []byte) error {
	if _, err := s.ReadToken(); err != nil {
		return err
	}
	if len(bytes.TrimLeft(data[s.InputOffset():], " \t\r\n")) > 0 {
		return errors.New("text follows the JSON value")
	}
	return nil
}

// ParseObject validates data and splits it into members, which alias data.
func ParseObject(data []byte) (Object, error) {
	return parseObject(data, func(s *scanner, _ string) (Raw, error) { return s.value(data) })
}

func parseObject(data []byte, readValue func(s *scanner, name string) (Raw, error)) (Object, error) {
	s := scan(data)
	defer s.release()
	open, err := s.ReadToken()
	if errors.Is(err, io.EOF) || err == nil && open.Kind() != '{' {
		return nil, ErrNotObject
	}
	if err != nil {
		return nil, err
	}
	object := make(Object, 0, 4)
	for s.PeekKind() == '"' {
		if len(object) == MaxMembers {
			return nil, ErrTooMany
		}
		name, err := s.ReadValue()
		if err != nil {
			return nil, err
		}
		member := Member{Name: memberName(name)}
		if member.Value, err = readValue(s, member.Name); err != nil {
			return nil, err
		}
		object = append(object, member)
	}
	if err := s.finish(data); err != nil {
		return nil, err
	}
	return object, nil
}

// memberName allocates nothing for the names that every call has.
func memberName(quoted []byte) string {
	for _, name := range [...]string{
		"id", "jsonrpc", "method", "params", "name", "arguments", "node_id", "result", "content",
	} {
		if name == string(quoted[1:len(quoted)-1]) {
			return name
		}
	}
	return Unquote(quoted)
}

// ParseArray validates data and splits it into elements, which alias data.
func ParseArray(data []byte) ([]Raw, error) { return ParseArrayUpTo(data, MaxElements) }

// ParseArrayUpTo is ParseArray for at most limit elements.
func ParseArrayUpTo(data []byte, limit int) ([]Raw, error) {
	if Kind(data) != '[' {
		return nil, errors.New("not a JSON array")
	}
	s := scan(data)
	defer s.release()
	if _, err := s.ReadToken(); err != nil {
		return nil, err
	}
	elements := []Raw{}
	for s.PeekKind() != ']' {
		if len(elements) == limit {
			return nil, ErrTooMany
		}
		element, err := s.value(data)
		if err != nil {
			return nil, err
		}
		elements = append(elements, element)
	}
	if err := s.finish(data); err != nil {
		return nil, err
	}
	return elements, nil
}

// Get returns a member's value, or nil. Of repeated names the last counts, as it does in JavaScript, Python and Go.
func (o Object) Get(name string) Raw {
	for i := len(o) - 1; i >= 0; i-- {
		if o[i].Name == name {
			return o[i].Value
		}
	}
	return nil
}

// Text returns a member's string, or "" if it holds none.
func (o Object) Text(name string) string { return Unquote(o.Get(name)) }

// Flag reports whether a member is true.
func (o Object) Flag(name string) bool { return string(o.Get(name)) == "true" }

// Object returns a member's object, or nil if it holds none.
func (o Object) Object(name string) Object { return AsObject(o.Get(name)) }

// Array returns a member's elements, or nil if it holds no array.
func (o Object) Array(name string) []Raw {
	elements, _ := ParseArray(o.Get(name))
	return elements
}

// Set replaces a member's value in place, or adds the member at the end.
func (o *Object) Set(name string, value Raw) {
	found := false
	for i := range *o {
		if (*o)[i].Name == name {
			(*o)[i].Value = value
			found = true
		}
	}
	if !found {
		*o = append(*o, Member{name, value})
	}
}

// Take removes a member and returns its value.
func (o *Object) Take(name string) Raw {
	value := o.Get(name)
	if value != nil {
		*o = slices.DeleteFunc(*o, func(m Member) bool { return m.Name == name })
	}
	return value
}

// JSON encodes the object.
func (o Object) JSON() Raw {
	size := 2
	for _, m := range o {
		size += len(m.Name) + len(m.Value) + 4
	}
	out := append(make([]byte, 0, size), '{')
	for i, m := range o {
		if i > 0 {
			out = append(out, ',')
		}
		out = append(appendQuoted(out, m.Name), ':')
		out = append(out, m.Value...)
	}
	return append(out, '}')
}

// WiderThan reports whether data has more than limits[i] values at nesting level i+1, where level 1
// is the members of data itself. It guards a decoder, to which each value costs far more memory than
// its few bytes of JSON. Deeper levels are not counted, and malformed JSON is left to that decoder.
func WiderThan(data []byte, limits ...int) bool {
	s := scan(data)
	defer s.release()
	left := slices.Clone(limits)
	for {
		level := s.StackDepth()
		next := s.PeekKind()
		parent, tokens := s.StackIndex(level)
		isName := parent == '{' && tokens%2 == 0
		if level > 0 && !isName && next != ']' {
			left[level-1]--
			if left[level-1] < 0 {
				return true
			}
		}
		var err error
		if level == len(limits) && (next == '{' || next == '[') {
			err = s.SkipValue()
		} else {
			_, err = s.ReadToken()
		}
		if err != nil || s.StackDepth() == 0 {
			return false
		}
	}
}

// Kind returns '{', '[', '"', '0', 't', 'f' or 'n' for a value, and 0 for none.
func Kind(value []byte) byte { return byte(jsontext.Value(value).Kind()) }

// Absent reports whether a value is missing or null.
func Absent(value Raw) bool { return len(value) == 0 || string(value) == "null" }

// AsObject returns the members of value, or nil if it is not an object.
func AsObject(value Raw) Object {
	if Kind(value) != '{' {
		return nil
	}
	object, _ := ParseObject(value)
	return object
}

// Quote encodes a string. Invalid UTF-8 becomes U+FFFD.
func Quote(text string) Raw { return appendQuoted(make([]byte, 0, len(text)+2), text) }

func appendQuoted(out []byte, text string) []byte {
	out, _ = jsontext.AppendQuote(out, text)
	return out
}

// Unquote returns the string in value, or "" if it is not one.
func Unquote(value Raw) string {
	if Kind(value) != '"' {
		return ""
	}
	text, _ := jsontext.AppendUnquote(make([]byte, 0, 64), value)
	return string(text)
}

// Array encodes elements as an array.
func Array(elements []Raw) Raw {
	size := len("[]") + len(elements)
	for _, element := range elements {
		size += len(element)
	}
	out := append(make([]byte, 0, size), '[')
	for i, element := range elements {
		if i > 0 {
			out = append(out, ',')
		}
		out = append(out, element...)
	}
	return append(out, ']')
}

// Encode encodes a value of the program's own. It panics if JSON cannot hold it.
func Encode(value any) Raw {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		panic(fmt.Sprintf("mcp: encode %T: %v", value, err))
	}
	return bytes.TrimSuffix(out.Bytes(), []byte("\n"))
}

// ValidUTF8 replaces bytes that are not UTF-8, for which a client would refuse the whole message.
// In valid JSON they can only be inside strings.
func ValidUTF8(value Raw) Raw {
	if utf8.Valid(value) {
		return value
	}
	return bytes.ToValidUTF8(value, []byte(string(utf8.RuneError)))
}

// OneLine makes JSON fit for stdio and SSE, in place. In valid JSON a line
// break can only be white space between tokens.
func OneLine(value []byte) []byte {
	for _, lineBreak := range []byte("\n\r") {
		for rest := value; ; {
			i := bytes.IndexByte(rest, lineBreak)
			if i < 0 {
				break
			}
			rest[i] = ' '
			rest = rest[i+1:]
		}
	}
	return value
}
