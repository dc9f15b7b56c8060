package workflow

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestHashIsNexusDocks(t *testing.T) {
	const want = "sha256:b5585642ecf95e6bd63292bcf45526b24c232647404f61e61fa36ee78b50852d"
	for _, title := range []string{"Rotate logs", "\ufeffRotate logs\r\n"} {
		f := newFixture(t)
		f.do(publishArgs("rotate-logs", "1.0.0", args{
			"title": title, "match": args{"keywords": []string{"logs"}, "type": "ops"},
			"completion_conditions": []string{"Disk use < 80%"},
			"steps":                 []args{{"id": "run", "title": "Rotate", "phase": "execute"}},
			"status":                "", "hash": "mine", "published_at": "", "retired_at": "2020-01-01T00:00:00Z",
		}))
		got := f.do(args{"action": "get", "template_id": "rotate-logs"}).Template
		equal(t, got.Hash, want)
		equal(t, got.RetiredAt.IsZero() && !got.PublishedAt.IsZero(), true)
	}
}

func TestEveryProblemIsNamedAtOnce(t *testing.T) {
	f := newFixture(t)
	f.refuses(args{"action": "publish", "template": args{
		"id": "a/b", "version": 1.1, "source_evolution_id": "evo_1", "completion_conditions": []string{" "},
		"match": args{"keywords": []string{"--"}, "devices": "laptop"}, "contract": args{"inputs": []string{"a"}},
		"steps": []args{{"id": "a", "title": "A", "phase": "plan"}, {"id": "a", "phase": "check"}},
	}}, codeInvalid, "id may have", "version must be a string", "title is required", "source_evolution_id must",
		"completion_conditions needs",
		`"--" holds no word`, "match.devices must be a list", "contract.outputs needs", "steps[0].phase must",
		`steps[1].id repeats "a"`, "steps[1].title is")
	f.refuses(args{"action": "publish"}, codeInvalid, "needs a template")
	f.refuses(publishArgs("..", "1", nil), codeInvalid, "not dots alone")
	f.refuses(publishArgs("big", "1", args{"completion_conditions": []string{strings.Repeat("x", maxTemplateBytes)}}),
		codeInvalid, "64 KiB")
	f.refuses(publishArgs("many", "1", args{"steps": make([]args, 200)}), codeInvalid, "more.")
	equal(t, f.do(args{"action": "list"}).listed(), "")
}

func TestWhatIsAccepted(t *testing.T) {
	f := newFixture(t)
	published := f.do(publishArgs("a", "1", args{
		"title": "逐条记录证据", "owner": "me", "completion_conditions": []string{"Done", "", "DONE"},
		"steps": []args{{"id": "s", "title": "每一步", "phase": " Verify", "notes": "x"}},
	}))
	equal(t, published.Ignored, []string{"steps[0].notes", "owner"})
	got := f.do(args{"action": " GET ", "template_id": "a", "template_version": nil}).Template
	equal(t, got.Conditions, []string{"Done"})
	equal(t, got.Steps, []step{{"s", "每一步", "verify"}})
}

func TestLongTemplatesNeedAReason(t *testing.T) {
	f := newFixture(t)
	var steps []args
	for i := range maxSteps + 1 {
		steps = append(steps, args{"id": fmt.Sprint(i), "title": "Step", "phase": "check"})
	}
	f.refuses(publishArgs("long", "1", args{"steps": steps}), codeInvalid, "steps has 9 entries")
	request := publishArgs("long", "1",
		args{"steps": steps, "allow_long_template": true, "long_template_reason": "short"})
	f.refuses(request, codeInvalid, "at least 12 characters")
	request["long_template_reason"], request["allow_long_template"] = "nine machines, one each", false
	f.refuses(request, codeInvalid, "steps has 9 entries")
	delete(request, "allow_long_template")
	equal(t, f.do(request).Summary.StepCount, 9)
}

func TestVersionOrder(t *testing.T) {
	// The versions of one group are equal.
	groups := []string{
		"alpha", "beta", "0.9", "1.0.0-alpha", "1.0.0-rc1 1.0.0-RC.1", "1.0.0-rc2", "1.0.0-rc10", "1 1.0 1.0.0 v1",
		"1.0.0.1", "1.2.0 1.02", "1.9.0", "1.10.0", "v2 2.0.0", "2027-01-15", "2027-02-01", "99999999999999999999999",
	}
	for i, lower := range groups {
		for j, higher := range groups {
			for _, a := range strings.Fields(lower) {
				for _, b := range strings.Fields(higher) {
					if got := compareVersions(a, b); got != cmp.Compare(i, j) {
						t.Errorf("%s against %s: %d", a, b, got)
					}
				}
			}
		}
	}
}

func TestLifeOfVersions(t *testing.T) {
	f := newFixture(t)
	f.do(publishArgs("a", "1.9.0", nil))
	first := f.do(args{"action": "get", "template_id": "a"}).Template
	equal(t, f.do(publishArgs("a", "1.10.0", nil)).Replaced, "1.9.0")
	old := f.do(args{"action": "get", "template_id": "a", "template_version": "1.9.0"}).Template
	equal(t, old.Status == retired && old.Hash != first.Hash && !old.RetiredAt.IsZero() &&
		old.PublishedAt.Equal(first.PublishedAt), true)

	f.refuses(publishArgs("a", "1.9.0", nil), codeImmutable)
	f.refuses(publishArgs("a", "1.10.0", args{"title": "Other"}), codeImmutable)
	f.refuses(publishArgs("a", "1.9.1", nil), codeLower, "retire 1.10.0 first")
	f.refuses(retireArgs("a", "1.9.0"), codeNotActive)
	f.refuses(retireArgs("a", "7"), codeNotFound)
	f.refuses(retireArgs("a", ""), sdk.InvalidArgument, "template_version")
	equal(t, f.do(args{"action": "list"}).listed(), "a@1.10.0 active")

	equal(t, f.do(retireArgs("a", "1.10.0")).Summary.Status, retired)
	f.refuses(args{"action": "get", "template_id": "a"}, codeNotActive, "1.10.0")
	equal(t, f.do(publishArgs("a", "1.9.1", nil)).Replaced, "")
	overview := parse[summary](f.do(args{"action": "list"}).Templates[0])
	equal(t, fmt.Sprint(overview.Version, []int{overview.VersionCount, overview.ActiveCount, overview.RetiredCount}),
		"1.9.1[3 1 2]")
	f.do(retireArgs("a", "1.9.1"))
	equal(t, f.do(args{"action": "list"}).listed(), "a@1.10.0 retired")
	equal(t, f.do(args{"action": "list", "template_status": "active"}).listed(), "")
	equal(t, f.do(args{"action": "list", "template_status": "retired"}).listed(),
		"a@1.9.0 retired, a@1.9.1 retired, a@1.10.0 retired")
}

func TestGetMany(t *testing.T) {
	f := newFixture(t)
	for _, id := range []string{"a", "b", "c", "d"} {
		f.do(publishArgs(id, "1", nil))
	}
	f.do(retireArgs("d", "1"))
	matchArgs := func(ids ...string) args { return args{"action": "get_many", "template_ids": ids} }
	got := f.do(matchArgs("c", "a"))
	equal(t, got.listed(), "c@1 active, a@1 active")
	equal(t, got.CompositionRequired, true)
	f.refuses(matchArgs("a", "a"), sdk.InvalidArgument)
	f.refuses(matchArgs("a", "b", "c", "d"), sdk.InvalidArgument)
	f.refuses(matchArgs("a", "d"), codeNotActive)
	f.refuses(matchArgs("a", "z"), codeNotFound)
	f.refuses(matchArgs("a", strings.Repeat("z", 600)), codeNotFound)
}

func TestListsArePaged(t *testing.T) {
	f := newFixture(t)
	var want []string
	for _, id := range []string{"a", "b", "c"} {
		for version := range 71 {
			f.do(publishArgs(id, fmt.Sprint(version), nil))
			want = append(want, fmt.Sprintf("%s@%d retired", id, version))
		}
		want = want[:len(want)-1]
	}
	var pages []string
	for _, at := range [][2]int{{0, 100}, {100, 200}, {200, 0}} {
		page := f.do(args{"action": "list", "template_status": "retired", "offset": at[0]})
		equal(t, [2]int{page.Total, page.NextOffset}, [2]int{210, at[1]})
		pages = append(pages, page.listed())
	}
	equal(t, strings.Join(pages, ", "), strings.Join(want, ", "))
	equal(t, f.do(args{"action": "list", "offset": 9}).listed(), "")
}

// Two registries on one storage are what two processes are during a restart.
func TestOverlappingProcessesLeaveOneActive(t *testing.T) {
	p := New()
	other := &registry{}
	sdk.AddTool(p, sdk.Tool{Name: "other", Lenient: true}, func(ctx context.Context, in struct {
		Input string `json:"input"`
	}) (any, error) {
		return other.manage(ctx, parse[input]([]byte(in.Input)))
	})
	f := fixture{sdktest.New(t, p), t}
	equal(t, f.do(args{"action": "list"}).listed(), "")
	var publishers sync.WaitGroup
	codes := make([]string, 40)
	for i := range codes {
		publishers.Go(func() {
			tool := toolName
			request := publishArgs("a", fmt.Sprint(i/2), nil)
			if i%2 == 0 {
				tool = "other"
				request = args{"input": string(encode(request))}
			}
			_, err := f.Call(sdktest.Owner, tool, request)
			codes[i] = sdk.Code(err)
		})
	}
	publishers.Wait()
	published := 0
	for i, code := range codes {
		if code == "" {
			published++
			equal(t, codes[i^1] != "", true)
		} else {
			contains(t, codeLower+" "+codeImmutable, code)
		}
	}
	equal(t, f.do(args{"action": "list", "template_status": "active"}).listed(), "a@19 active")
	equal(t, strings.Count(f.do(args{"action": "list", "template_status": "retired"}).listed(), retired), published-1)

	_, err := f.Call(sdktest.Owner, "other", args{"input": string(encode(retireArgs("a", "19")))})
	equal(t, err, nil)
	equal(t, f.do(args{"action": "list"}).listed(), "a@19 retired")
}

func TestSharedContext(t *testing.T) {
	f := newFixture(t)
	shared := func() []byte {
		raw, err := f.SharedContext(sdktest.Caller{Token: "reader", ReadOnly: true}, pluginName)
		equal(t, err, nil)
		return raw
	}
	equal(t, string(shared()), `{"workflow_templates":[]}`)
	f.do(publishArgs("a", "1", nil))
	f.do(publishArgs("b", "1", nil))
	f.do(retireArgs("b", "1"))
	equal(t, parse[contextPart](shared()),
		contextPart{Templates: []sharedTemplate{{"a", "Title of a"}}, Rules: sharedRules})
	contains(t, string(shared()), "action match", "source_template_ids")
	for i := range 40 {
		f.do(publishArgs(fmt.Sprint("long", i), "1", args{"title": strings.Repeat("长", maxTitle)}))
	}
	part := parse[contextPart](shared())
	equal(t, len(part.Templates) > 20, true)
	contains(t, part.Warnings[0].Message, fmt.Sprintf("shows %d of 41", len(part.Templates)))
}
