package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/pelletier/go-toml/v2"
	"github.com/zricethezav/gitleaks/v8/config"

	"github.com/nexusd/nexusd/sdk"
)

const maskPrefix = "[nexusd-masked:"

// gitleaks has the rules of the version in go.mod. Its own detector is not used, because that reports no offsets, and
// takes quadratic time on a text with many secrets.
var gitleaks = sync.OnceValues(func() (config.Config, error) {
	var parsed config.ViperConfig
	if err := toml.Unmarshal([]byte(config.DefaultConfig), &parsed); err != nil {
		return config.Config{}, err
	}
	return parsed.Translate()
})

// urlPassword is a common kind that gitleaks has no rule for.
var urlPassword = config.Rule{
	RuleID: "url-password", Keywords: []string{"://"}, Regex: regexp.MustCompile(`://[^\s:/@"'<>]*:([^\s/@"'<>]+)@`),
}

type scanner struct {
	index index
	// literal are the rules that also see a text before it is unescaped, since a backslash may be part of their secret.
	literal []rule
	allowed []*config.Allowlist
}

func newScanner(patterns, skip []string) (*scanner, error) {
	defaults, err := gitleaks()
	if err != nil {
		return nil, err
	}
	known := append(defaults.GetOrderedRules(), urlPassword)
	for _, id := range skip {
		if !slices.ContainsFunc(known, func(r config.Rule) bool { return r.RuleID == id }) {
			return nil, sdk.Invalidf("There is no rule %q.", id)
		}
	}
	var rules, literal []rule
	for _, r := range known {
		if r.Regex != nil && !slices.Contains(skip, r.RuleID) { // some only match the names of files
			rules = append(rules, newRule(r))
			if r.RuleID == urlPassword.RuleID {
				literal = append(literal, newRule(r))
			}
		}
	}
	for _, pattern := range patterns {
		compiled, err := regexp.Compile(pattern)
		if err != nil {
			return nil, sdk.Invalidf("The pattern %q is wrong: %v.", pattern, err)
		}
		custom := rule{Rule: config.Rule{RuleID: "custom", Regex: compiled}}
		rules, literal = append(rules, custom), append(literal, custom)
	}
	return &scanner{newIndex(rules), literal, defaults.Allowlists}, nil
}

// binary matches the places where MCP has base64, which a mask would corrupt.
var binary = regexp.MustCompile(`^/(content/\d+|contents/\d+|messages/\d+/content)(/resource)?/(data|blob)$`)

// maskJSON returns value with the credentials in its strings masked, or nil if it has none.
func (s *scanner) maskJSON(ctx context.Context, value []byte) (masked []byte, _ error) {
	in := jsontext.NewDecoder(bytes.NewBuffer(value), jsontext.AllowDuplicateNames(true),
		jsontext.AllowInvalidUTF8(true))
	var copied int64
	for name := ""; ctx.Err() == nil; {
		kind, length := in.StackIndex(in.StackDepth())
		isName := kind == '{' && length%2 == 0
		if in.PeekKind() != '"' {
			if _, err := in.ReadToken(); errors.Is(err, io.EOF) && masked != nil {
				return append(masked, value[copied:]...), nil
			} else if errors.Is(err, io.EOF) {
				return nil, nil
			} else if err != nil {
				return nil, err
			}
			continue
		}
		raw, err := in.ReadValue()
		if err != nil {
			return nil, err
		}
		unquoted, _ := jsontext.AppendUnquote(nil, raw) // it replaces invalid Unicode, and then reports that
		text, label := string(unquoted), name
		if isName {
			name, label = text[:min(len(text), 100)], ""
		} else if (name == "data" || name == "blob") && in.StackDepth() <= 5 &&
			binary.MatchString(string(in.StackPointer())) {
			continue
		}
		if changed := s.mask(ctx, label, text); changed != text {
			masked = append(masked, value[copied:in.InputOffset()-int64(len(raw))]...)
			masked, _ = jsontext.AppendQuote(masked, changed) // it is valid by now
			copied = in.InputOffset()
		}
	}
	return nil, ctx.Err()
}

type finding struct {
	span
	rule string
}

// findAll returns the credentials in text, in order.
func (s *scanner) findAll(ctx context.Context, text string) (found []finding) {
	plain := unescape(text)
	for r, parts := range s.index.candidates(plain.text) {
		for _, part := range parts {
			if ctx.Err() != nil {
				return nil
			}
			for _, secret := range s.find(r, plain.text, part) {
				found = append(found, finding{span{plain.original(secret.start), plain.original(secret.end)}, r.RuleID})
			}
		}
	}
	for i := 0; plain.shifts != nil && i < len(s.literal); i++ {
		for _, secret := range s.find(&s.literal[i], text, span{0, len(text)}) {
			found = append(found, finding{secret, s.literal[i].RuleID})
		}
	}
	isGeneric := func(f finding) int { return strings.Count(f.rule, "generic") } // the more telling name wins
	slices.SortFunc(found, func(a, b finding) int {
		return cmp.Or(a.start-b.start, isGeneric(a)-isGeneric(b), cmp.Compare(a.rule, b.rule))
	})
	return found
}

// mask replaces the credentials in text. Many rules know one only by the name in front of it.
func (s *scanner) mask(ctx context.Context, name, text string) string {
	whole := name + ": " + text
	found := s.findAll(ctx, whole)
	if found == nil {
		return text
	}
	var out strings.Builder
	copied := len(whole) - len(text)
	for _, f := range found {
		if f.start >= copied || out.Len() == 0 && f.end > copied {
			fmt.Fprintf(&out, "%s%s%s]", whole[copied:max(f.start, copied)], maskPrefix, f.rule)
		}
		copied = max(copied, f.end)
	}
	return out.String() + whole[copied:]
}

// find returns the secrets that one rule finds in a part of a text.
func (s *scanner) find(rule *rule, whole string, part span) (found []span) {
	text := whole[part.start:part.end]
	for _, match := range rule.Regex.FindAllStringSubmatchIndex(text, -1) {
		start, end := secretOf(rule, match)
		secret := text[start:end]
		if rule.hasName {
			match[0] = nameBefore(text, match[0])
		}
		allows := func(list *config.Allowlist) bool {
			target := secret
			if list.RegexTarget == "match" {
				target = text[match[0]:match[1]]
			}
			isStopWord, _ := list.ContainsStopWord(secret)
			// The others depend on a file's path, or on the rest of the line.
			applies := list.RegexTarget != "line" && list.MatchCondition == config.AllowlistMatchOr
			return applies && (isStopWord || list.RegexAllowed(target))
		}
		isOurs := rule.RuleID == "custom" || rule.RuleID == urlPassword.RuleID
		switch {
		case secret == "", strings.Contains(secret, maskPrefix), rule.Entropy > 0 && entropy(secret) <= rule.Entropy:
		case isOurs || !slices.ContainsFunc(rule.Allowlists, allows) && !slices.ContainsFunc(s.allowed, allows):
			found = append(found, span{part.start + start, part.start + end})
		}
	}
	return found
}

// secretOf picks the rule's group, or else the first that has matched, or else the whole match.
func secretOf(rule *rule, match []int) (start, end int) {
	for group := max(rule.SecretGroup, 1); 2*group < len(match); group++ {
		if match[2*group] < match[2*group+1] {
			return match[2*group], match[2*group+1]
		}
	}
	return match[0], match[1]
}

// entropy is Shannon's, in bits for each byte.
func entropy(text string) (bits float64) {
	var counts [256]float64
	for i := range len(text) {
		counts[text[i]]++
	}
	for _, count := range counts {
		if share := count / float64(len(text)); count > 0 {
			bits -= share * math.Log2(share)
		}
	}
	return bits
}
