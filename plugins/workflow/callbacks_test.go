package workflow

import (
	"fmt"
	"strings"
	"testing"
)

func TestANodeChangesTemplatesOnlyIfGranted(t *testing.T) {
	f := newFixture(t)
	for _, step := range [][2]string{
		{"publish", string(encode(publishArgs("a", "1", args{"status": ""})))}, {"a/1/retire", "{}"},
	} {
		status, body := f.CallBack("POST /v1/workflow-templates/"+step[0], step[1])
		equal(t, status, 403)
		contains(t, body, "nexusd node allow node_dock workflow.write")
		status, body = f.CallBack("POST /v1/workflow-templates/"+step[0], step[1], "workflow.write")
		equal(t, status, 200)
		contains(t, body, `"template":{"id":"a"`, `"template_summary":{"id":"a"`)
	}
}

func TestANodesListHasEveryTemplateInOneAnswer(t *testing.T) {
	f := newFixture(t)
	for i := range 2 * pageSize {
		f.do(publishArgs(fmt.Sprint("t", i), "1", args{"description": strings.Repeat("字", 2000)}))
	}
	status, body := f.CallBack("GET /v1/workflow-templates?status=active", "")
	equal(t, status, 200)
	list := parse[nodeListing]([]byte(body))
	equal(t, len(list.Items), 2*pageSize)
	equal(t, len(list.Templates), 2*pageSize)
	equal(t, list.Items[0].Description, "")

	_, body = f.CallBack("GET /v1/workflow-templates?status=retired", "")
	contains(t, body, `"items":[]`, `"templates":[]`)
	status, _ = f.CallBack("GET /v1/workflow-templates?status=draft", "")
	equal(t, status, 400)
}
