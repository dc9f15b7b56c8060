package protocol

import (
	"crypto/rand"
	"encoding/hex"
)

// NewErrorID returns an id to put in an Internal error's message, and to log its cause under as error_id.
func NewErrorID() string {
	var random [6]byte
	_, _ = rand.Read(random[:]) // never fails
	return "err_" + hex.EncodeToString(random[:])
}
