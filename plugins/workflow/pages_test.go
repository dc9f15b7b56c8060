package workflow

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

func TestThePagesListOpenAndRetire(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	contains(t, f.Visit(listPage).Body, "No template is published")
	const (
		id     = "a.b"
		markup = "<script>x</script>"
	)
	some := []string{markup}
	f.do(publishArgs(id, "1.9", nil))
	f.do(publishArgs(id, "1.10", args{
		"title": markup, "description": markup, "completion_conditions": some,
		"steps": []args{{"id": "a", "title": "Look " + markup, "phase": "check"}},
		"match": args{"keywords": some, "devices": []string{"laptop"}, "type": "ops"},
		"contract": args{
			"inputs": some, "outputs": some, "authority": some, "forbidden_changes": []string{"No reboot"},
			"validation": some,
		},
	}))
	listed := f.Visit(listPage).Body
	opened := f.Visit(pageOf(id, "1.10")).Body
	contains(t, listed, "Active (1)", "Retired (1)", "version=1.10")
	contains(t, opened, "Look &lt;script&gt;", "check", "laptop", "ops", "No reboot", "version=1.9",
		`name="retire" value="1.10" data-confirm`)
	equal(t, strings.Contains(listed+opened, markup), false)
	contains(t, f.Visit(listPage+"?show=retired").Body, "version=1.9")
	contains(t, f.Visit(pageOf(id, "1.9")).Body, "The active one is")
	equal(t, f.Visit(pageOf(id, "3")).Status, 404)

	f.Visit(pageOf(id, "1.10") + "&retire=1.10")
	equal(t, f.do(args{"action": "list"}).listed(), "a.b@1.10 active")
	contains(t, f.Visit(pageOf(id, "1.10"), "retire", "1.10").Notice, "is retired")
	equal(t, f.do(args{"action": "list"}).listed(), "a.b@1.10 retired")
	contains(t, f.Visit(pageOf(id, "1.10"), "retire", "1.10").Body, `class="problem"`, "already retired")
	equal(t, f.Audited(), []string{"workflow.retire a.b 1.10"})
	contains(t, f.Visit(listPage).Body, "Every template is retired")
}

func TestThePageSaysWhyAGoalMatches(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.do(publishArgs("logs", "1",
		args{"match": args{"keywords": []string{"logs", "ops"}, "type": "ops", "devices": []string{"nas"}}}))
	try := func(query ...any) string { return f.Visit(page.Link(listPage, query...)).Body }
	contains(t, try("goal", "rotate the log", "type", "ops", "device", "nas"),
		"Use the template", "95 points", "+25 The goal has the keyword “logs”", "+60 The type is “ops”",
		"+5 The device is “nas”", "+5 The keyword “ops” is only in", "Only words count")
	contains(t, try("goal", "ops", "type", "ops"), "Consider the template", "It stops at 84")
	contains(t, try("goal", `"><b>cake`), "Plain task", `value="&#34;&gt;&lt;b&gt;cake"`)
	long := strings.Repeat("x", maxQueryBytes+1)
	contains(t, try("goal", long), `class="problem"`, long)
}

func TestAReadersPagesOfferNothingThatIsRefused(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	reader := f.As(f.AddUser("ada", sdk.Member, "workflow.read"))
	const publish = "/console/tools/" + toolName
	contains(t, f.Visit(listPage).Body, publish)
	equal(t, strings.Contains(reader.Visit(listPage).Body, publish), false)

	f.do(publishArgs("a", "1", args{"source_evolution_id": "evo_0123456789abcdef"}))
	for address, offers := range map[string][]string{
		listPage + "?goal=a": {"/vector/embeddings"},
		pageOf("a", "1"):     {`name="retire"`, "/evolution/records"},
	} {
		contains(t, f.Visit(address).Body, offers...)
		shown := reader.Visit(address).Body
		contains(t, shown, "Title of a")
		for _, offer := range offers {
			equal(t, strings.Contains(shown, offer), false)
		}
	}
}

func TestThePagesArePaged(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for version := range rowsPerPage + 2 {
		f.do(publishArgs("a", fmt.Sprint(version), nil))
	}
	last := f.Visit(listPage + "?show=retired&page=9").Body
	contains(t, last, "51–51 of 51", "version=50")
	equal(t, strings.Count(last, "lead-cell"), 1)
	contains(t, f.Visit(pageOf("a", "51")+"&page=6").Body, "51–52 of 52", "version=0")
}
