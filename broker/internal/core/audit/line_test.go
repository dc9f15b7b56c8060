package audit

import (
	"encoding/json"
	"math/rand/v2"
	"reflect"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
)

// randomRecord fills any field that is stored, so that a new one is tested too.
func randomRecord(random *rand.Rand, texts []string) (r Record) {
	r.Time = time.UnixMilli(random.Int64N(4e12)).UTC()
	for field, value := range reflect.ValueOf(&r).Elem().Fields() {
		if field.Tag.Get("json") == "-" || random.IntN(3) == 0 {
			continue
		}
		switch value.Kind() {
		case reflect.String:
			value.SetString(texts[random.IntN(len(texts))] + texts[random.IntN(len(texts))])
		case reflect.Int64:
			value.SetInt(random.Int64() >> random.IntN(64))
		case reflect.Float64:
			value.SetFloat(float64(random.IntN(1e9)) / 1000)
		case reflect.Bool:
			value.SetBool(true)
		}
	}
	return r
}

func TestALineIsReadAsItWasWritten(t *testing.T) {
	random := rand.New(rand.NewPCG(24, 1))
	plain := []string{"", "a", "é密", ",", "}", ":", " ", "<"}
	for i := range 2000 {
		texts := plain
		if i%2 == 1 {
			texts = append([]string{`"`, `\`, "\n", `","tool":"`}, plain...)
		}
		want := line{Record: randomRecord(random, texts), Position: random.IntN(3)}
		text := want.appendLine(nil, want.Position)
		if i%2 == 0 && !new(line).decodePlain(string(text)) {
			t.Fatalf("%s is left to encoding/json", text)
		}
		var got line
		check(t, got.decode(text))
		if want.size = len(text); got != want {
			t.Fatalf("%s was read as %+v", text, got)
		}
		// A line that is cut or lacks a byte may still be JSON, and is then read as such.
		at := random.IntN(len(text))
		for _, damaged := range []string{string(text[:at]), string(text[:at]) + string(text[at+1:])} {
			var ours, theirs line
			err := ours.decode([]byte(damaged))
			valid := json.Unmarshal([]byte(damaged), &theirs) == nil && utf8.ValidString(damaged)
			if theirs.size = len(damaged); valid && (err != nil || ours != theirs) {
				t.Fatalf("%s was read as %+v: %v", damaged, ours, err)
			}
		}
	}
}

func TestAfterSkipsNothingSinceATime(t *testing.T) {
	l := openLog(t, storetest.New(t), 1<<20, 1<<20)
	var times []time.Time
	for range 5 {
		time.Sleep(2 * time.Millisecond) // a record keeps no finer time
		times = append(times, time.Now().Truncate(time.Millisecond))
		check(t, l.Commit(Record{}, nil))
	}
	for i, since := range append(times, time.Now().AddDate(500, 0, 0)) {
		page, err := l.After(0, Query{Since: since, Limit: 10})
		if check(t, err); len(page.Records) != len(times)-i {
			t.Errorf("since the time of record %d there are %d", i, len(page.Records))
		}
	}
}
