// Package seal encrypts stored values. It is shared, because the plugin host also runs outside the broker, in sdktest.
package seal

import (
	"crypto/aes"
	"crypto/cipher"
)

// Sealer encrypts with AES-GCM. It binds each value to a label, such as its key, so that the value cannot be moved.
type Sealer struct{ aead cipher.AEAD }

// New takes a 32-byte key, and panics if AES does not accept it.
func New(key []byte) Sealer {
	block, err := aes.NewCipher(key)
	if err != nil {
		panic(err)
	}
	aead, _ := cipher.NewGCMWithRandomNonce(block) // fails only for another cipher
	return Sealer{aead}
}

// Seal encrypts value.
func (s Sealer) Seal(value []byte, label string) []byte {
	return s.aead.Seal(nil, nil, value, []byte(label))
}

// Open fails if the value or its label is not as it was sealed.
func (s Sealer) Open(sealed []byte, label string) ([]byte, error) {
	return s.aead.Open(nil, nil, sealed, []byte(label))
}
