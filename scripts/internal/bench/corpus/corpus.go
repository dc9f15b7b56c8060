// Package corpus makes up notes and tools whose words are as unevenly common as a language's.
package corpus

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
)

const (
	noteBytes  = 2000
	vocabulary = 200_000
	// The commonest words of a language are its stop words.
	commonest = "the of and to in is it for on with as at by that this was are be or from"
)

var (
	stopWords = strings.Fields(commonest)
	syllables = strings.Fields("ba ce di fo gu ha je ki lo mu na pe ri so tu va we xi yo zu tran ster plin gor mant")
	endings   = []string{"", "", "s", "ing", "ed"}
)

func wordOf(rank uint64, random *rand.Rand) string {
	if rank < uint64(len(stopWords)) {
		return stopWords[rank]
	}
	word := ""
	for ; rank > 0; rank /= uint64(len(syllables)) {
		word += syllables[rank%uint64(len(syllables))]
	}
	return word + "t" + endings[random.IntN(len(endings))]
}

// note is the same for the same number.
func note(number int) string {
	random := rand.New(rand.NewPCG(1, uint64(number)))
	zipf := rand.NewZipf(random, 1.1, 2.7, vocabulary)
	var text strings.Builder
	words := func(count int) {
		for range count {
			text.WriteString(" " + wordOf(zipf.Uint64(), random))
		}
	}
	text.WriteString("---\ntype: recall\nscope: project\nstatus: active\nsource: user-confirmed\ntags: [notes, " +
		"work]\ncreated_at: 2030-01-31T08:00:00Z\n---\n\n#")
	for words(5); text.Len() < noteBytes; words(12) {
		text.WriteString([]string{".", ".", ",", ".\n\n"}[random.IntN(4)])
	}
	return text.String() + "\n"
}

// Write puts count notes of 2 KB into dir.
func Write(dir string, count int) error {
	for number := range count {
		path := filepath.Join(dir, fmt.Sprintf("folder-%d", number/500), fmt.Sprintf("note-%d.md", number))
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return err
		}
		if err := os.WriteFile(path, []byte(note(number)), 0o600); err != nil {
			return err
		}
	}
	return nil
}

// Questions returns runs of eight words, each from one of count notes.
func Questions(count int) (questions []string) {
	const (
		asked   = 1000
		length  = 8
		skipped = 30 // the front matter and the title
	)
	random := rand.New(rand.NewPCG(2, 2))
	for range asked {
		words := strings.Fields(note(random.IntN(count)))[skipped:]
		questions = append(questions, strings.Join(words[random.IntN(len(words)-length):][:length], " ")+"?")
	}
	return questions
}

// Prose returns a function that makes up the given number of words.
func Prose(random *rand.Rand) func(count int) string {
	zipf := rand.NewZipf(random, 1.1, 2.7, vocabulary)
	return func(count int) string {
		words := make([]string, count)
		for i := range words {
			words[i] = wordOf(zipf.Uint64(), random)
		}
		return strings.Join(words, " ")
	}
}
