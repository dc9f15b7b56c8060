package notes

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"

	"github.com/nexusd/nexusd/sdk"
)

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
