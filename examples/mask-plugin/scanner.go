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
	RuleID: "url-password", Keywords: []string{"@"}, Regex: regexp.MustCompile(`://[^\s:/@"'<>]*:([^\s/@"'<>]+)@`),
}

type scanner struct {
	rules   []config.Rule
	allowed []*config.Allowlist
}

func newScanner(patterns, skip []string) (*scanner, error) {
	defaults, err := gitleaks()
	if err != nil {
		return nil, err
	}
	s := &scanner{rules: append(defaults.GetOrderedRules(), urlPassword), allowed: defaults.Allowlists}
	for _, id := range skip {
		if !slices.ContainsFunc(s.rules, func(r config.Rule) bool { return r.RuleID == id }) {
			return nil, sdk.Invalidf("There is no rule %q.", id)
		}
	}
	s.rules = slices.DeleteFunc(s.rules, func(r config.Rule) bool {
		return r.Regex == nil || slices.Contains(skip, r.RuleID) // some only match the names of files
	})
	for _, pattern := range patterns {
		compiled, err := regexp.Compile(pattern)
		if err != nil {
			return nil, sdk.Invalidf("The pattern %q is wrong: %v.", pattern, err)
		}
		s.rules = append(s.rules, config.Rule{RuleID: "custom", Regex: compiled})
	}
	return s, nil
}

// binary matches the places where MCP has base64, which a mask would corrupt.
var binary = regexp.MustCompile(`^/(content/\d+|contents/\d+|messages/\d+/content)(/resource)?/(data|blob)$`)

// maskJSON returns value with the credentials in its strings masked, or nil if it has none.
func (s *scanner) maskJSON(ctx context.Context, value []byte) (masked []byte, _ error) {
	in := jsontext.NewDecoder(bytes.NewBuffer(value), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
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
		} else if (name == "data" || name == "blob") && in.StackDepth() <= 5 && binary.MatchString(string(in.StackPointer())) {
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
	start, end int
	rule       string
}

// mask replaces the credentials in text. Many rules know one only by the name in front of it.
func (s *scanner) mask(ctx context.Context, name, text string) string {
	whole := name + ": " + text
	lower := strings.ToLower(whole)
	var found []finding
	for _, rule := range s.rules {
		mentioned := func(keyword string) bool { return strings.Contains(lower, keyword) }
		if (len(rule.Keywords) == 0 || slices.ContainsFunc(rule.Keywords, mentioned)) && ctx.Err() == nil {
			found = append(found, s.find(rule, whole)...)
		}
	}
	isGeneric := func(f finding) int { return strings.Count(f.rule, "generic") } // the more telling name wins
	slices.SortFunc(found, func(a, b finding) int { return cmp.Or(a.start-b.start, isGeneric(a)-isGeneric(b)) })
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

func (s *scanner) find(rule config.Rule, text string) (found []finding) {
	for _, match := range rule.Regex.FindAllStringSubmatchIndex(text, -1) {
		start, end := secretOf(rule, match)
		secret := text[start:end]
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
			found = append(found, finding{start, end, rule.RuleID})
		}
	}
	return found
}

// secretOf picks the rule's group, or else the first that has matched, or else the whole match.
func secretOf(rule config.Rule, match []int) (start, end int) {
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
