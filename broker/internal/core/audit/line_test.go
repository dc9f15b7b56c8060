package audit

import (
	"math/rand/v2"
	"reflect"
	"testing"
	"time"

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
	texts := []string{"", "a", "é密", ",", "}", ":", " ", "<", `"`, `\`, "\n", `","tool":"`}
	for range 2000 {
		want := line{Record: randomRecord(random, texts), Position: random.IntN(3)}
		text := want.appendLine(nil, want.Position)
		var got line
		check(t, got.decode(text))
		if want.size = len(text); got != want {
			t.Fatalf("%s was read as %+v", text, got)
		}
	}
}

func TestAfterATimeSkipsNoRecordAndReachesTheEnd(t *testing.T) {
	l := openLog(t, storetest.New(t), 1<<20, 1<<20)
	var times []time.Time
	for range 5 {
		time.Sleep(2 * time.Millisecond) // a record keeps no finer time
		times = append(times, time.Now().Truncate(time.Millisecond))
		check(t, l.Commit(Record{}, nil))
	}
	all, err := l.After(0, Query{Limit: 10})
	check(t, err)
	time.Sleep(2 * time.Millisecond)
	for i, since := range append(times, time.Now(), time.Now().AddDate(500, 0, 0)) {
		page, err := l.After(0, Query{Since: since, Limit: 10})
		if check(t, err); len(page.Records) != max(len(times)-i, 0) || page.Cursor != all.Cursor {
			t.Errorf("since time %d there are %d, up to %d of %d", i, len(page.Records), page.Cursor, all.Cursor)
		}
	}
}
