package workflow

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
	"github.com/nexusd/nexusd/sdk/vectors"
)

func TestKeywordsMatchWholeWords(t *testing.T) {
	for _, c := range []struct {
		keyword, goal string
		want          bool
	}{
		{"go", "peel a mango", false}, {"go", "upgrade Go.", true}, {"log", "fix the login", false},
		{"log", "rotate logs", true}, {"deploying", "Deployed it", true}, {"policy", "all policies", true},
		{"vm", "stop the VMs", true},
		{"production", "a product page", false}, {"organization", "an organ", false}, {"note", "do not", false},
		{"note", "noted", true}, {"gpu", "two GPUs", true},
		{"use", "using", true}, {"status", "statuses", true}, {"copy", "copied", true}, {"plan", "planned", true},
		{"plan", "a plane", false}, {"fix", "fixes", true},
		{"rotate logs", "rotating the log", true}, {"rotate logs", "logs rotate", false},
		{"rotate logs", "rotate keys and logs", false},
		{"blue-green", "a blue green switch", true}, {"nginx", "edit nginx.conf", true},
		{"node.js", "update Node.js", true}, {"c++", "build the C++17 code", true}, {"c++", "build the C code", false},
		{"c", "build c++", false}, {"c#", "a C# app", true}, {"c#", "a C app", false}, {"issue", "see issue#4", true},
		{"pg_restore", "run pg_restore -d", true}, {"pg_restore", "restore pg", false},
		{"日志", "清理旧日志文件", true}, {"日志", "今日同志", false}, {"docker", "重启docker容器", true}, {"写脚本", "写个脚本", true},
		{"ｎｇｉｎｘ", "NGINX", true}, {"café", "cafe\u0301", true}, {"backup", "\ufeffbackup\r\n", true}, {"Ⱥ", "ⱥ", true},
	} {
		v := newMatcher(matchRules{Keywords: []string{c.keyword}}).score(newMatchQuery(c.goal, "", ""), vectors.Hit{})
		if (v.Score > 0) != c.want {
			t.Errorf("%q in %q: score %d", c.keyword, c.goal, v.Score)
		}
	}
}

func TestOneWordIsOneHit(t *testing.T) {
	m := newMatcher(matchRules{Keywords: []string{"log", "logs", "logging"}})
	equal(t, m.score(newMatchQuery("show the logs", "", ""), vectors.Hit{}).Score, keywordPoints)
	equal(t, m.score(newMatchQuery("logging: log to logs", "", ""), vectors.Hit{}).Score, 3*keywordPoints)
}

func TestRecommendationsHoldForAnyTemplate(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 8))
	vocabulary := []string{
		"go", "c++", "pg_restore", "日志", "备份", "rotate keys", "deploy", "deployment", "nginx", "ops", "laptop", "nexus",
		"VMs", "k8s", "blue-green",
	}
	unrelated := []string{"mango", "bake", "a", "cake", "for", "今天", "ergo", "shops", "restore", "c", "the"}
	pick := func(from []string, n int) (picked []string) {
		for _, i := range random.Perm(len(from))[:n] {
			picked = append(picked, from[i])
		}
		return picked
	}
	for range 3000 {
		keywords := pick(vocabulary, 3+random.IntN(len(vocabulary)-2))
		// Often the type and the device are keywords as well.
		taskType := pick(vocabulary, 1)[0]
		device := pick(vocabulary, 1)[0]
		rules := matchRules{Keywords: keywords, Type: taskType, Devices: []string{device}}
		known := &cachedFamily{family: family{Sequence: 1, Active: &summary{ID: "t"}}, matcher: newMatcher(rules)}
		near := neighbours{"t": {Sequence: 1, Cosine: 0.9, Closeness: random.Float64() * relatedCloseness}}
		recommended := func(words []string, taskType, device string) string {
			goal := strings.Join(pick(words, len(words)), pick([]string{" ", ", ", "\r\n"}, 1)[0])
			recommended, _ := recommend(rank([]*cachedFamily{known}, newMatchQuery(goal, taskType, device), near)[0])
			return recommended
		}
		noise := pick(unrelated, random.IntN(len(unrelated)))
		goal := append(pick(keywords, 3), noise...)
		if recommended(goal, pick([]string{"", "other", taskType}, 1)[0], "") == plainTask {
			t.Fatalf("three keywords of %+v in %q gave %s", rules, goal, plainTask)
		}
		if recommended(noise, taskType, pick([]string{"", device}, 1)[0]) == useTemplate {
			t.Fatalf("the unrelated %q gave %s for %+v at %+v", noise, useTemplate, rules, near)
		}
	}
}

func matchArgs(goal, taskType, device string) args {
	return args{"action": "match", "goal": goal, "type": taskType, "device": device}
}

func TestMatchRanksAndExplains(t *testing.T) {
	f := newFixture(t)
	f.do(publishArgs("logs", "1", args{
		"match": args{
			"keywords": []string{"logs", "rotate", "disk", "ops"}, "type": "ops", "devices": []string{"Laptop"},
		},
	}))
	f.do(publishArgs("certs", "1",
		args{"match": args{"keywords": []string{"certificate"}, "type": "tls", "devices": []string{"laptop"}}}))
	f.do(publishArgs("gone", "1", args{"match": args{"keywords": []string{"logs"}}}))
	f.do(retireArgs("gone", "1"))

	got := f.do(matchArgs("Rotate the log", "OPS", "laptop"))
	equal(t, got.Candidates, []candidate{{ID: "logs", Version: "1", Title: "Title of logs", Score: 120,
		Reason: "keyword:logs, keyword:rotate, type:ops, device:Laptop, keyword_in_type_or_device:ops"}})
	equal(t, fmt.Sprintln(got.Recommended, got.BestScore, got.UsedVectors, got.Status),
		"use_template 120 false unavailable\n")
	contains(t, got.Note, "keywords, type and device only")

	equal(t, f.do(matchArgs("rotate logs to free the disk", "tls", "")).Candidates[0].ID, "logs")
	equal(t, f.do(matchArgs("order pizza for ops", "ops", "laptop")).Recommended, considerTemplate)
	hinted := f.do(matchArgs("bake a cake", "", "laptop"))
	equal(t, fmt.Sprintln(hinted.Count, hinted.Candidates[0].ID, hinted.Recommended), "2 certs plain_task\n")
	equal(t, f.do(args{"action": "match"}).Candidates, []candidate{})
	f.refuses(matchArgs(strings.Repeat("x", maxQueryBytes+1), "", ""), sdk.TooLarge)

	for i := range maxCandidates + 2 {
		f.do(publishArgs(fmt.Sprint("t", i), "1", args{"match": args{"type": "many"}}))
	}
	many := f.do(matchArgs("", "many", ""))
	equal(t, [2]int{many.Count, many.Omitted}, [2]int{maxCandidates, 2})
}

// fakeVectorPlugin plays the vector plugin. Its background work reads the changes after each cursor that it is sent.
func fakeVectorPlugin(answer vectors.Answer, cursors <-chan uint64, pages chan<- vectors.Changes) *sdk.Plugin {
	p := sdk.New(vectors.Plugin)
	p.Uses.Plugins = []string{pluginName}
	sdk.AddMethod(p, vectors.SearchMethod, func(context.Context, vectors.Query) (vectors.Answer, error) {
		return answer, nil
	})
	sdk.AddMethod(p, vectors.StatusMethod, func(context.Context, vectors.StatusRequest) (vectors.Status, error) {
		return answer.Status, nil
	})
	p.Run = func(ctx context.Context) error {
		for {
			select {
			case <-ctx.Done():
				return nil
			case after := <-cursors:
				var page vectors.Changes
				err := sdk.Invoke(ctx, pluginName, vectors.ChangesMethod, vectors.Cursor{After: after}, &page)
				pages <- page
				if err != nil {
					return err
				}
			}
		}
	}
	return p
}

func TestVectorsAddToTheScore(t *testing.T) {
	f := newFixture(t, fakeVectorPlugin(vectors.Answer{
		Status: vectors.Status{State: vectors.Ready, Model: "m", Dimension: 3, Items: 2},
		Hits: []vectors.Hit{
			{ID: "near", Cosine: 0.9, Closeness: 0.5, Sequence: 1},
			{ID: "far", Cosine: 0.84, Closeness: 0.2, Sequence: 2},
			{ID: "unknown", Cosine: 1, Closeness: 1, Sequence: 9},
		},
	}, nil, nil))
	f.do(publishArgs("near", "1", args{"match": args{"type": "a"}}))
	f.do(publishArgs("far", "1", args{"match": args{"type": "b"}}))
	got := f.do(matchArgs("something", "a", ""))
	equal(t, fmt.Sprintln(got.Recommended, got.Candidates[0].Reason, got.Count, got.UsedVectors, got.vectorState),
		"use_template type:a, vector:0.90 2 true {ready 2 m }\n")
	equal(t, f.do(matchArgs("something", "b", "")).Recommended, considerTemplate)
	index := f.do(args{"action": "vector_index"})
	equal(t, index.Available && index.Dimension == 3, true)

	f.do(publishArgs("near", "2", args{"match": args{"type": "a"}}))
	equal(t, f.do(matchArgs("something", "a", "")).Candidates[0].Reason, "type:a")
}

func TestClosenessEarnsThePointsAndNotTheCosine(t *testing.T) {
	for closeness, want := range map[float64]int{0: 0, 0.14: 0, 0.15: 30, 0.25: 50, 0.3: 60, 1: 60} {
		for _, cosine := range []float64{0.3, 0.9} {
			equal(t, matcher{}.score(matchQuery{}, vectors.Hit{Cosine: cosine, Closeness: closeness}).Score, want)
		}
	}
}

func TestVectorStatesHaveNexusDocksNames(t *testing.T) {
	for want, status := range map[string]vectors.Status{
		"not_configured": {State: vectors.NotConfigured}, "unavailable": {State: vectors.Unavailable},
		"missing": {State: vectors.Building}, "stale": {State: vectors.Building, Items: 1},
	} {
		status.Reason = "Because."
		f := newFixture(t, fakeVectorPlugin(vectors.Answer{Status: status}, nil, nil))
		for _, request := range []args{matchArgs("goal", "", ""), {"action": "vector_index"}} {
			got := f.do(request)
			equal(t, got.Status, want)
			equal(t, got.Available, false)
			contains(t, got.Note, "Because.")
		}
	}
}

func TestOnlyActiveTemplatesAreEmbedded(t *testing.T) {
	cursors, pages := make(chan uint64), make(chan vectors.Changes, 1)
	f := newFixture(t, fakeVectorPlugin(vectors.Answer{}, cursors, pages))
	changes := func(after uint64) vectors.Changes {
		cursors <- after
		return <-pages
	}
	f.do(publishArgs("a", "1", nil))
	f.do(publishArgs("b", "1", nil))
	f.do(retireArgs("b", "1"))
	f.do(publishArgs("a", "2", args{"description": "Second"}))
	equal(t, changes(0), vectors.Changes{Total: 1, Items: []vectors.Item{
		{ID: "b", Sequence: 3, Deleted: true},
		{ID: "a", Sequence: 4, Title: "Title of a", Text: "Second\n\n- Run\n- Done"},
	}})
	equal(t, len(changes(4).Items), 0)
	for i := range changesPage + 1 {
		f.do(publishArgs(fmt.Sprint("t", i), "1", nil))
	}
	equal(t, [2]int{len(changes(4).Items), len(changes(4 + changesPage).Items)}, [2]int{changesPage, 1})
}

func BenchmarkMatchAmong1000(b *testing.B) {
	f := newFixture(b)
	for i := range 1000 {
		f.do(publishArgs(fmt.Sprint("t", i), "1", args{
			"match": args{"keywords": []string{fmt.Sprint("service", i), "restart", "rotate logs", "disk", "备份"}},
		}))
	}
	for b.Loop() {
		_, err := f.Call(sdktest.Owner, toolName, matchArgs("restart service7 and rotate its logs", "ops", "laptop"))
		if err != nil {
			b.Fatal(err)
		}
	}
}
