package origin

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/scripts/internal/bench/corpus"
)

// Sample names a made-up result, which is the same in every process.
type Sample struct {
	Bytes int `json:"bytes"`
	// Random asks for the base64 of random bytes, as a picture is, in place of JSON records.
	Random bool `json:"random"`
}

// TextMember comes just before a sample's Text.
const TextMember = `"text":"`

const (
	sampleHead = `{"content":[{"type":"text",` + TextMember
	sampleTail = `"}]}`
)

// samples has those made so far, so that making one is no part of a call.
var samples sync.Map

// Result returns a tool's result of exactly s.Bytes, if that is room for one. It must not be changed.
func (s Sample) Result() json.RawMessage {
	result, made := samples.Load(s)
	if !made {
		result, _ = samples.LoadOrStore(s, s.generate())
	}
	return result.(json.RawMessage)
}

// Text returns the result's text as JSON has it, with the closing quote.
func (s Sample) Text() []byte {
	result := s.Result()
	return result[len(sampleHead) : len(result)-len(sampleTail)+1]
}

func (s Sample) generate() json.RawMessage {
	source := rand.NewChaCha8([32]byte{24})
	end := max(s.Bytes-len(sampleTail), len(sampleHead))
	result := append(make([]byte, 0, s.Bytes+4096), sampleHead...)
	if s.Random {
		noise := make([]byte, s.Bytes)
		_, _ = source.Read(noise) // it never fails
		result = base64.StdEncoding.AppendEncode(result, noise)
	}
	for records := newTracker(rand.New(source)); len(result) < end; {
		quoted := mcp.Quote(records.next() + "\n")
		result = append(result, quoted[1:len(quoted)-1]...)
	}
	result = result[:end]
	for i := end - 1; result[i] == '\\'; i-- { // half an escape
		result[i] = ' '
	}
	return append(result, sampleTail...)
}

// tracker lists the issues of a made-up tracker, as a REST API would: ids, links, times, people and prose.
type tracker struct {
	random *rand.Rand
	prose  func(words int) string
	people []string
	number int
	now    time.Time
}

func newTracker(random *rand.Rand) *tracker {
	t := &tracker{random: random, prose: corpus.Prose(random), now: time.Date(2030, 1, 31, 8, 0, 0, 0, time.UTC)}
	for range 200 {
		t.people = append(t.people, fmt.Sprintf(`{"login":"%s","id":%d,"type":"User"}`,
			strings.ReplaceAll(t.prose(2), " ", "-"), random.IntN(1e8)))
	}
	return t
}

func (t *tracker) next() string {
	random := t.random
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	t.number++
	t.now = t.now.Add(time.Duration(random.IntN(7200)) * time.Second)
	updated := t.now.Add(time.Duration(random.IntN(30*86400)) * time.Second)
	return fmt.Sprintf(`{"id":%d,"uuid":"%016x%016x","number":%d,`+
		`"url":"https://tracker.example.com/api/projects/site/issues/%[4]d","title":"%s","state":"%s","locked":%t,`+
		`"author":%s,"assignee":%s,"labels":["%s","%s"],"comments":%d,"created_at":"%s","updated_at":"%s","body":"%s"}`,
		1e9+t.number*1000+random.IntN(1000), random.Uint64(), random.Uint64(), t.number, t.prose(3+random.IntN(6)),
		pick("open", "closed", "closed"), random.IntN(20) == 0, pick(t.people...), pick("null", pick(t.people[:20]...)),
		pick("bug", "feature", "question", "docs"), pick("low", "normal", "high"), int(random.ExpFloat64()*4),
		t.now.Format(time.RFC3339), updated.Format(time.RFC3339), t.prose(int(random.ExpFloat64()*25)))
}
