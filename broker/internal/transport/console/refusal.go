package console

import (
	"errors"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/sdk/page"
)

// The broker's own errors name their field with fault.At. Those of a node or a plugin have only their words.

// aboutInput returns the error if changing a field could mend it.
func aboutInput(err error) *fault.Error {
	refusal, ok := errors.AsType[*fault.Error](err)
	if !ok || page.FieldOf(err) != "" || refusal.Code != fault.InvalidArgument && refusal.Code != fault.Conflict {
		return nil
	}
	return refusal
}

// atNamed puts err beside the field of the first word that its message has. It takes words and fields in turn.
func atNamed(err error, wordsAndFields ...string) error {
	refusal := aboutInput(err)
	for pair := range slices.Chunk(wordsAndFields, 2) {
		if refusal != nil && strings.Contains(strings.ToLower(refusal.Message), pair[0]) {
			return page.At(pair[1], err)
		}
	}
	return err
}

// identifier takes in the punctuation of a URL or a path, whose parts name no setting.
var identifier = lazyregexp.New(`[\w/-]+(?:[.:=?&][\w/-]+)*`)

// atSetting puts err beside the first setting that it names. Where a name is no ordinary word, or starts the message,
// it is replaced by the label that the form shows.
func atSetting(err error, fields []field) error {
	refusal := aboutInput(err)
	if refusal == nil {
		return err
	}
	var first string
	message := identifier.ReplaceAllStringFunc(refusal.Message, func(word string) string {
		for _, f := range fields {
			if f.Name != word {
				continue
			}
			if first == "" {
				first = f.Input()
			}
			if strings.Contains(word, "_") || strings.HasPrefix(refusal.Message, word) {
				return f.Label
			}
		}
		return word
	})
	return page.At(first, fault.New(refusal.Code, "%s", message))
}
