package store

import (
	"crypto/aes"
	"crypto/cipher"
)

// Sealer encrypts values, each bound to a context without which it does not open.
type Sealer struct{ aead cipher.AEAD }

// NewSealer takes one of a Store's keys.
func NewSealer(key []byte) Sealer {
	block, err := aes.NewCipher(key)
	if err != nil {
		panic(err) // a Store's keys have a length that AES takes
	}
	aead, _ := cipher.NewGCMWithRandomNonce(block) // it fails only for another cipher
	return Sealer{aead}
}

// Seal encrypts value.
func (s Sealer) Seal(value []byte, context string) []byte {
	return s.aead.Seal(nil, nil, value, []byte(context))
}

// Open fails if the value or its context is not as it was sealed.
func (s Sealer) Open(sealed []byte, context string) ([]byte, error) {
	return s.aead.Open(nil, nil, sealed, []byte(context))
}
