package live

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk/sdktest"
)

// furnish gives a person 10 agents with 10 messages each, and 5 vault keys. It returns the last agent.
func furnish(person client) (agent client) {
	for i := range 10 {
		agent = person.agent(fmt.Sprint("a", i))
		for range 10 {
			agent.tell("owner", strings.Repeat("word ", 40))
		}
		person.store(fmt.Sprint("key", i/2), object{"value": fmt.Sprint("value-of-key-", i)})
	}
	return agent
}

func BenchmarkOnePerson(b *testing.B) {
	person := ownerOf(b, sdktest.New(b, New()))
	person.configure(object{"per_minute": 1_000_000})
	agent := furnish(person)
	for _, operation := range []struct {
		name string
		run  func()
	}{
		{"threads", func() { person.threads() }},
		{"history", func() { person.page("a0", "") }},
		{"page", func() { person.do("GET", chatPage, nil) }},
		{"pull", func() { agent.pull("key0") }},
		{"send and poll", func() { person.tell(agent.name, "Hello"); agent.poll("") }},
	} {
		b.Run(operation.name, func(b *testing.B) {
			for b.Loop() {
				operation.run()
			}
		})
	}
}

func BenchmarkToAnotherPerson(b *testing.B) {
	first := ownerOf(b, sdktest.New(b, New()))
	first.configure(object{"per_minute": 1_000_000})
	ben := first.person("ben")
	ben.agent("codex")
	ben.allow("admin", "codex")
	for b.Loop() {
		first.tell("codex@ben", "Hello")
	}
}
