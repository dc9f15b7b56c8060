package words

import (
	"strings"
	"unicode/utf8"

	"github.com/blevesearch/snowballstem"
	"github.com/blevesearch/snowballstem/english"
)

// Stem returns what the forms of an English word have in common. Any other token is its own stem.
func Stem(word string) string {
	if strings.ContainsFunc(word, func(r rune) bool { return r < 'a' || r > 'z' }) {
		return word
	}
	if plain, ok := irregular[word]; ok {
		word = plain
	}
	env := snowballstem.NewEnv(word)
	english.Stem(env)
	return env.Current()
}

// Beginnings returns what each word that has this stem starts with. Trying those is far quicker than Stem.
func Beginnings(stem string) []string {
	// The stemmer rewrites at most the last two letters that it leaves.
	return append([]string{stem[:max(len(stem)-2, min(len(stem), 2))]}, irregularForms[stem]...)
}

var irregularForms = func() map[string][]string {
	forms := map[string][]string{}
	for form := range irregular {
		forms[Stem(form)] = append(forms[Stem(form)], form)
	}
	return forms
}()

// singular drops the s of an abbreviation's plural, such as GPUs, which the stemmer would leave.
func singular(word string) string {
	letters, plural := strings.CutSuffix(word, "s")
	if plural && len(letters) > 1 && letters[len(letters)-1] <= 'Z' &&
		strings.Trim(letters, "ABCDEFGHIJKLMNOPQRSTUVWXYZ") == "" {
		return letters
	}
	return word
}

// TrimEnding drops the commonest endings. Unlike Stem, it treats a misspelt word as it does the right one.
func TrimEnding(word []byte) []byte {
	for _, ending := range [...]string{"ing", "es", "ed", "s", "e"} {
		if rest := len(word) - len(ending); rest > 0 && string(word[rest:]) == ending {
			return word[:rest]
		}
	}
	return word
}

// irregular has the common forms that no suffix rule reaches, less those that are also other words.
var irregular = func() map[string]string {
	plain := map[string]string{}
	for forms := range strings.SplitSeq(
		`become became, begin began begun, break broke broken, bring brought, build built, buy bought, catch caught,
		child children, choose chose chosen, come came, deal dealt, die dying, lie lying, tie tying,
		draw drew drawn, drink drank, drive drove driven, eat ate eaten, fall fell fallen, feel felt, fight fought,
		find found, fly flew flown, foot feet, forget forgot forgotten, freeze froze frozen, get got gotten,
		give gave given, go goes went gone, grow grew grown, hang hung, hear heard, hide hid hidden, hold held,
		index indices, keep kept, know knew known, learn learnt, lose lost, make made, man men, mean meant,
		meet met, mouse mice, pay paid, ride rode ridden, run ran, say said, see saw seen, sell sold, send sent,
		show shown, sing sang sung, sit sat, sleep slept, speak spoke spoken, spend spent, stand stood,
		steal stole stolen, swim swam, take took taken, teach taught, tell told, think thought, throw threw thrown,
		tooth teeth, understand understood, wake woke woken, wear wore worn, win won, woman women,
		write wrote written`, ",") {
		fields := strings.Fields(forms)
		for _, form := range fields[1:] {
			plain[form] = fields[0]
		}
	}
	return plain
}()

var stopWords = func() map[string]bool {
	set := map[string]bool{}
	for word := range strings.FieldsSeq(`a an the this that these those some any each both either such
		i me my mine myself we us our ours you your yours he him his himself she her hers herself it its itself
		they them their theirs themselves
		what which who whom whose when where why how there here
		am is are was were be been being do does did doing done have has had having
		can could shall should will would might must
		don doesn didn isn aren wasn weren hasn haven hadn couldn shouldn wouldn
		and or but nor so if then than because as while not no also too very just
		of in on at to for from by with about into onto over during through between
		的 了 是 在 我 你 他 她 它 们 这 那 哪 什 么 怎 吗 呢 吧 啊 和 与 有 个 不 也 都 就 把 被 里 谁`) {
		set[word] = true
	}
	return set
}()

// IsStop reports whether a word says little of what a question is about.
func IsStop(word string) bool { return stopWords[word] }

// contraction returns the length of the 's, 'll or the like that text starts with.
func contraction(text string) int {
	quote, size := utf8.DecodeRuneInString(text)
	if quote != '\'' && quote != '’' {
		return 0
	}
	ending := text[size:min(len(text), size+3)]
	if end := strings.IndexFunc(ending, func(r rune) bool { return !inWord(r) }); end >= 0 {
		ending = ending[:end]
	}
	switch strings.ToLower(ending) {
	case "s", "t", "d", "m", "re", "ve", "ll":
		return size + len(ending)
	}
	return 0
}

// languageSuffix returns the length of what follows the letter in C++, C# or F#.
func languageSuffix(text string) int {
	for _, name := range []string{"c++", "g++", "c#", "f#"} {
		if len(text) >= len(name) && strings.EqualFold(text[:len(name)], name) {
			return len(name) - 1
		}
	}
	return 0
}
