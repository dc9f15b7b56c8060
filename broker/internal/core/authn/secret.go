package authn

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/fault"
)

// Hash is the stored form of a secret. Secrets are random, so a fast hash is enough.
type Hash string

// HashOf returns the stored form of secret.
func HashOf(secret string) Hash {
	sum := sha256.Sum256([]byte(secret))
	return Hash(hex.EncodeToString(sum[:]))
}

// Matches compares in constant time.
func (h Hash) Matches(secret string) bool { return hmac.Equal([]byte(h), []byte(HashOf(secret))) }

// NewSecret returns 192 random bits behind a prefix that tells people and secret scanners what they are.
func NewSecret(prefix string) (secret string, hash Hash) {
	secret = randomHex(prefix, 24)
	return secret, HashOf(secret)
}

// NewID returns an id that is short enough for a model to copy.
func NewID(prefix string) string { return randomHex(prefix, 8) }

func randomHex(prefix string, size int) string {
	random := make([]byte, size)
	_, _ = rand.Read(random) // never fails
	return prefix + hex.EncodeToString(random)
}

// MaxName is the longest name of a node or token, in characters.
const MaxName = 100

// CleanName trims a name, and refuses one that could pass for an id with this
// prefix or a selector, or that could not stand in a URL path or a terminal.
func CleanName(name, idPrefix string) (string, error) {
	name = strings.TrimSpace(name)
	lower := strings.ToLower(name)
	random, hasPrefix := strings.CutPrefix(lower, idPrefix)
	forbidden := func(r rune) bool { return !unicode.IsGraphic(r) || strings.ContainsRune("/,*", r) }
	switch {
	case name == "" || utf8.RuneCountInString(name) > MaxName:
		return "", fault.At("name", fault.New(fault.InvalidArgument, "A name must have 1 to %d characters.", MaxName))
	case strings.ContainsFunc(name, forbidden):
		return "", fault.At("name", fault.New(fault.InvalidArgument,
			"The name %q has a control character, a slash, a comma or a star; choose another.", name))
	case name == "." || name == ".." || strings.HasPrefix(lower, authz.TagPrefix) ||
		hasPrefix && len(random) == len(NewID("")):
		return "", fault.At("name", fault.New(fault.InvalidArgument,
			"The name %q looks like an id, a tag or a path; choose another.", name))
	}
	return name, nil
}
