package stage3

import (
	"strings"

	"github.com/nexusd/nexusd/sdk/secrets"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	maxText  = 2048
	maxBrief = 300
	// maxScanned bounds the work that one huge text from a node can cause.
	maxScanned = 8 * maxText
)

// clean redacts before it shortens, since half a secret may no longer look like one.
func clean(text string) string {
	text = textutil.Truncate(strings.TrimSpace(text), maxScanned)
	return textutil.Truncate(secrets.Redact(text), maxText)
}

func cleanEach(texts ...*string) {
	for _, text := range texts {
		*text = clean(*text)
	}
}

// cleanList keeps positions, by which evidence is cited. It takes only as many
// texts as fit in room.
func cleanList(texts []string, most, room int) (cleaned []string) {
	for _, text := range texts[:min(len(texts), most)] {
		text = clean(text)
		room -= len(text)
		if room < 0 {
			break
		}
		cleaned = append(cleaned, text)
	}
	return cleaned
}

// brief makes another party's words fit for the history.
func brief(text string) string { return textutil.Truncate(clean(text), maxBrief) }
