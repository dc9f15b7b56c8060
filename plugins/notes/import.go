package notes

import (
	"bytes"
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

// ImportRequest offers one note to the import route.
type ImportRequest struct {
	Path string `json:"path"`
	// Content is the whole file, with its front matter.
	Content []byte `json:"content"`
	// Modified stands in for a missing updated_at.
	Modified time.Time `json:"modified"`
	// Backup marks a copy that may lag behind the note without its time showing it.
	Backup bool `json:"backup"`
	DryRun bool `json:"dry_run"`
}

// ImportAnswer says what became of it.
type ImportAnswer struct {
	// Outcome is imported, updated, unchanged or kept.
	Outcome string `json:"outcome"`
	Cause   string `json:"cause,omitempty"`
}

// read leaves the document as it was written, with its times, but for a BOM and CRLF.
func (in ImportRequest) read() (m metadata, document []byte, err error) {
	if !utf8.Valid(in.Content) {
		return m, nil, sdk.Invalidf("It is not UTF-8 text. Save it as UTF-8.")
	}
	if _, err := cleanPath(in.Path); err != nil { // a draft would derive one
		return m, nil, err
	}
	d, err := input{Path: in.Path, Content: string(in.Content)}.draft()
	if err != nil {
		return m, nil, err
	}
	text := textutil.Normalize(string(in.Content))
	if len(d.fields) == 0 {
		d.fields = parseLineByLine(text)
	}
	if m, err = describe(d.fields); err != nil {
		return m, nil, err
	}
	stamp, _ := textOf("updated_at", d.fields["updated_at"])
	updated, _ := time.Parse(time.RFC3339, stamp) // zero, if it is no time
	m.Path = d.path
	m.ContainsSecret = d.mentionsSecret()
	m.UpdatedAt = cmp.Or(updated.UTC(), in.Modified.UTC(), time.Now().UTC()).Truncate(time.Second)
	return m, []byte(text), nil
}

// parseLineByLine reads a note's front matter line by line, since NexusDock's need not be YAML as a whole.
func parseLineByLine(text string) frontMatter {
	fields := frontMatter{}
	if header, _, _ := textutil.CutFrontMatter(text, isFence); len(header) <= maxFrontMatter+len("\n") {
		for line := range strings.Lines(header) {
			if name, _, _ := strings.Cut(line, ":"); slices.Contains(leadingFields, name) {
				maps.Copy(fields, parseFrontMatter(line))
			}
		}
	}
	if !fields.isWhole() {
		return frontMatter{}
	}
	return fields
}

func (v *vault) importNote(ctx context.Context, in ImportRequest) (answer ImportAnswer, err error) {
	m, document, err := in.read()
	if err != nil {
		return answer, err
	}
	err = v.update(ctx, func(x *index) (c change, err error) {
		id, previous, err := resolveTarget(ctx, x, m.Path, true)
		if err != nil {
			return c, err
		}
		offered, untouched, err := findReceipt(ctx, x, m.Path, previous)
		if err != nil {
			return c, err
		}
		switch old := x.byPath[m.Path]; {
		case old == nil && offered:
			answer = ImportAnswer{"kept", "It was deleted here."}
		case old == nil:
			answer = ImportAnswer{Outcome: "imported"}
		case bytes.Equal(previous, document):
			answer = ImportAnswer{Outcome: "unchanged"}
		case !untouched:
			answer = ImportAnswer{"kept", "It was written or changed here."}
		case m.UpdatedAt.Before(old.UpdatedAt): // notes have no history to go back to
			answer = ImportAnswer{"kept", "A newer copy was imported before."}
		case in.Backup && m.UpdatedAt.Equal(old.UpdatedAt):
			answer = ImportAnswer{
				"kept", "This encrypted copy differs from the one that was imported before, and is no newer.",
			}
		default:
			answer = ImportAnswer{"updated", "It replaces the copy that was imported before."}
		}
		writes := answer.Outcome == "imported" || answer.Outcome == "updated"
		if in.DryRun || offered && !writes {
			return c, nil
		}
		k, err := x.writingKey(&c)
		if err != nil {
			return c, err
		}
		c.ops = append(c.ops, k.receiptSecret().receipt(m.Path, document))
		if !writes {
			return c, nil
		}
		if err := c.write(id, k, m, document); err != nil {
			return c, err
		}
		return c, sdk.Audit(ctx, "import", id)
	})
	return answer, err
}

const (
	// A receipt outlives its note, so that a later import can tell what was changed or deleted here.
	// Its key is a digest of the path, and its value one of the document that was offered.
	receiptPrefix = "imported/"
	// formerSecretsKey holds the receipt secrets of earlier keys, the latest first, encrypted to the present key.
	formerSecretsKey = "receipt-secrets"
)

// receiptSecret keys the digests of receipts, or storage would confirm a guessed path or password. It opens no note.
type receiptSecret [sha256.Size]byte

// HMAC hashes a key as long as an age identity first, so this gives the digests that the identity itself would.
func (k key) receiptSecret() receiptSecret {
	return sha256.Sum256([]byte(k.identity.(fmt.Stringer).String()))
}

func (s receiptSecret) digest(purpose string, data []byte) []byte {
	mac := hmac.New(sha256.New, s[:])
	mac.Write([]byte("nexusd import receipt " + purpose + "\n"))
	mac.Write(data)
	return mac.Sum(nil)
}

func (s receiptSecret) receiptKey(path string) string {
	return receiptPrefix + hex.EncodeToString(s.digest("path", []byte(path)))
}

func (s receiptSecret) receipt(path string, document []byte) sdk.Op {
	return sdk.Put(s.receiptKey(path), s.digest("document", document))
}

// receiptSecrets returns those of the present and of earlier keys, the latest first.
// saved reports whether the first key alone would lead to all of them.
func receiptSecrets(ctx context.Context, x *index) (secrets []receiptSecret, saved bool, err error) {
	stored, err := getOptional(ctx, formerSecretsKey)
	if err != nil {
		return nil, false, err
	}
	var former []receiptSecret
	underFirst := true
	for i, k := range x.keys() {
		secrets = append(secrets, k.receiptSecret())
		plain, err := k.decrypt(stored.Value)
		if err != nil || former != nil || len(plain)%sha256.Size != 0 {
			continue
		}
		for secret := range slices.Chunk(plain, sha256.Size) {
			former = append(former, receiptSecret(secret))
		}
		underFirst = i == 0
	}
	for _, secret := range former {
		if !slices.Contains(secrets, secret) {
			secrets = append(secrets, secret)
		}
	}
	return secrets, len(secrets) == 0 || underFirst && slices.Equal(secrets[1:], former), nil
}

// saveReceiptSecrets keeps receipts readable once the keys that made them are gone.
func saveReceiptSecrets(ctx context.Context, x *index) (change, error) {
	secrets, saved, err := receiptSecrets(ctx, x)
	if err != nil || saved {
		return change{}, err
	}
	for _, err := range sdk.Scan(ctx, sdk.Range{Prefix: receiptPrefix, KeysOnly: true}) {
		if err != nil {
			return change{}, err
		}
		var plain []byte
		for _, secret := range secrets[1:] {
			plain = append(plain, secret[:]...)
		}
		sealed, err := x.keys()[0].encrypt(plain)
		return change{ops: []sdk.Op{sdk.Put(formerSecretsKey, sealed)}}, err
	}
	return change{}, nil // nothing was ever imported
}

// findReceipt says whether an import has offered path before, and whether current is what it offered.
func findReceipt(ctx context.Context, x *index, path string, current []byte) (offered, untouched bool, err error) {
	secrets, _, err := receiptSecrets(ctx, x)
	for _, secret := range secrets {
		receipt, err := getOptional(ctx, secret.receiptKey(path))
		if err != nil || receipt.Version != 0 {
			return true, hmac.Equal(receipt.Value, secret.digest("document", current)), err
		}
	}
	return false, false, err
}
