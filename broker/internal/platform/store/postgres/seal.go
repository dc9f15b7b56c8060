package postgres

import (
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/klauspost/compress/s2"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/internal/seal"
)

// A stored value begins with its salt, whose first byte says whether it is compressed.
const (
	saltSize          = 13
	plain, compressed = 0, 1
)

var errUnsealed = errors.New("it is damaged, or was sealed with another key")

// sealer derives a key for each value. One AES-GCM key is good for 2^32 values, which a busy cluster writes in weeks.
type sealer []byte

func sealerOf(keys keyring.Keyring) sealer { return keys.Key("database values") }

func (s sealer) with(salt []byte) seal.Sealer { return seal.New(keyring.Sign(s, string(salt))) }

func (s sealer) seal(key string, value []byte) []byte { return s.sealAs(plain, key, value) }

// sealCompressed is only for a value without secrets, which its size could otherwise give away.
func (s sealer) sealCompressed(key string, value []byte) []byte {
	return s.sealAs(compressed, key, s2.Encode(nil, value))
}

func (s sealer) sealAs(form byte, key string, value []byte) []byte {
	salt := make([]byte, saltSize)
	_, _ = rand.Read(salt) // it never fails
	salt[0] = form
	return append(salt, s.with(salt).Seal(value, key)...)
}

func (s sealer) open(key string, sealed []byte) ([]byte, error) {
	if len(sealed) > saltSize {
		if value, err := s.with(sealed[:saltSize]).Open(sealed[saltSize:], key); err == nil && sealed[0] == compressed {
			return s2.Decode(nil, value)
		} else if err == nil {
			return value, nil
		}
	}
	return nil, fmt.Errorf("cannot read the record %q: %w", key, errUnsealed)
}
