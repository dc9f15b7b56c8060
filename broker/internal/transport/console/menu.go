package console

import (
	"cmp"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
)

// settingsPrefix starts the title of a page that is listed under the settings.
const settingsPrefix = "Settings: "

// tab is one page.
type tab struct{ Title, Path string }

// entry is a link of the menu, to the first of its tabs.
type entry struct {
	Title string
	Tabs  []*tab
	// Quiet keeps it out of the menu on other pages.
	Quiet bool
}

type group struct {
	Title   string
	Entries []*entry
}

// menu links every page. Here and Tab are nil on one that it does not list.
type menu struct {
	Groups  []*group
	Here    *entry
	Tab     *tab
	Waiting int
}

// single is an entry with one page.
func single(title, path string) *entry {
	return &entry{Title: title, Tabs: []*tab{{Title: title, Path: path}}}
}

// menu has the pages that the user may open. Before a sign-in it has all of them, since that may lead to any.
func (r *request) menu(path string) *menu {
	acts, inspects, several, pages := true, true, true, r.console.Admin.Pages()
	if r.SignIn != nil {
		acts, inspects, several = r.Acts(), r.Inspects(), r.SeveralUsers()
		pages = slices.DeleteFunc(pages, func(page pluginhost.Page) bool { return !page.OpensFor(r.SignIn.Principal) })
	}
	system := &entry{Title: "Nodes", Tabs: []*tab{{"Nodes", nodesPath}}}
	private, shared := &group{Title: "Yours"}, &group{Title: "Shared"}
	settings := &group{"Settings", []*entry{
		single("Account & Sessions", accountPath), single("MCP Access", accessPath), system,
	}}
	onNode := &group{Title: "On a node"}
	if acts {
		system.Tabs = append(system.Tabs, &tab{"Pair device", pairPath})
		onNode.Entries = []*entry{
			single("Files", filesPath), single("Tasks", tasksPath), single("Skills", skillsPath),
			single("MCP servers", serversPath),
		}
	}
	if inspects {
		system.Title, system.Tabs = "System & Nodes", append(system.Tabs, &tab{"Plugins", pluginsPath})
		if r.console.Cluster != nil {
			system.Tabs = append(system.Tabs, &tab{"Brokers", brokersPath})
		}
		people := single("People", peoplePath)
		people.Quiet = !several
		settings.Entries = append(settings.Entries, people)
	}
	tools := &entry{
		Title: "Tools",
		Tabs:  []*tab{{"Tools", toolsPath}, {"Changes", changesPath}, {"Preview", previewPath}},
	}
	m := &menu{Groups: []*group{
		{"", []*entry{single("Overview", homePath), tools, single("Activity", activityPath)}},
		private, shared, onNode, settings,
	}}
	slices.SortStableFunc(pages, func(a, b pluginhost.Page) int { return cmp.Compare(a.GetTitle(), b.GetTitle()) })
	for _, sections := range []bool{false, true} { // a page comes before its sections
		for _, page := range pages {
			if sections != (page.GetSectionOf() != "") {
				continue
			}
			parent := shared
			title, isSetting := strings.CutPrefix(cmp.Or(page.GetSectionOf(), page.GetTitle()), settingsPrefix)
			if isSetting {
				parent = settings
			} else if several && page.PerUser() {
				parent = private
			}
			e := m.entry(title, parent)
			e.Tabs = append(e.Tabs, &tab{strings.TrimPrefix(page.GetTitle(), settingsPrefix), page.GetPath()})
		}
	}
	for _, g := range []*group{private, shared, settings} {
		slices.SortStableFunc(g.Entries, func(a, b *entry) int {
			return cmp.Compare(strings.ToLower(a.Title), strings.ToLower(b.Title))
		})
	}
	m.locate(path)
	return m
}

// entry finds the one with this title, or adds it to a group.
func (m *menu) entry(title string, otherwise *group) *entry {
	for _, g := range m.Groups {
		if at := slices.IndexFunc(g.Entries, func(e *entry) bool { return e.Title == title }); at >= 0 {
			return g.Entries[at]
		}
	}
	added := &entry{Title: title}
	otherwise.Entries = append(otherwise.Entries, added)
	return added
}

// locate marks the page that path lies nearest below.
func (m *menu) locate(path string) {
	for _, g := range m.Groups {
		for _, e := range g.Entries {
			for _, t := range e.Tabs {
				if strings.HasPrefix(path+"/", t.Path+"/") && (m.Tab == nil || len(t.Path) > len(m.Tab.Path)) {
					m.Here, m.Tab = e, t
				}
			}
		}
	}
}
