package stage3

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func TestTheInputFitsItsBudgetAndAlwaysHasATask(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	text := func() string {
		words := []string{"deploy ", "部署失败", "0a1f9 ", "ошибка "}
		return redact(strings.Repeat(words[random.IntN(len(words))], 1+random.IntN(1<<random.IntN(9))))
	}
	for range 30 {
		var all input
		for range 1 + random.IntN(6) {
			facts := slices.Repeat([]string{text()}, random.IntN(4))
			all.Tasks = append(all.Tasks, task{Title: text(), Goal: text(), review: review{"r", facts, facts, facts}})
			all.Records = append(all.Records, record{Statement: text()}, record{Statement: text()})
			all.Templates = append(all.Templates, template{Description: text()})
		}
		budget := inputBudget(defaultContext << random.IntN(3))
		if in := all.fit(budget); cost(in) > budget || len(in.Tasks) == 0 {
			t.Fatalf("%d tasks and %d tokens, for a budget of %d", len(in.Tasks), cost(in), budget)
		}
	}
}

func TestOnlyACountThatShowsACutIsTakenForOne(t *testing.T) {
	prompt := strings.Repeat("The deploy failed again. ", 1000) // five tokens each
	for counted, want := range map[int]bool{0: false, 5000: false, 7000: false, 2050: true, 4096: true, 20000: true} {
		if got := wasCut(prompt, counted, 20000); got != want {
			t.Errorf("%d tokens: got %v", counted, got)
		}
	}
}

func TestTheAnswerIsFoundInWhateverSurroundsIt(t *testing.T) {
	const answer = `{"candidates": [{"statement": "Use } and {."}]}`
	for reply, want := range map[string]int{
		answer: 1, "Here is {my} answer:\n```json\n" + answer + "\n```\nAsk for {more}.": 1,
		`Not {"candidates": []} or {"a": 1}, but ` + answer: 1,
		"<think>" + answer + `</think>{"candidates": []}`:   0,
		`a draft: {"candidates": [1, 2]}</think>` + answer:  1,
		"<think>" + answer: -1, answer[:len(answer)-1]: -1, "": -1,
	} {
		got, err := candidatesOf(reply)
		if (err != nil) != (want < 0) || len(got) != max(want, 0) {
			t.Errorf("%s: got %s, %v", reply, got, err)
		}
	}
}
