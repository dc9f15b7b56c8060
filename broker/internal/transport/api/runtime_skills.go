package api

import "strings"

func (a *API) listSkills(r request) (any, error) { return a.readNode(r, []string{"skills"}) }

func (a *API) showSkill(r request) (any, error) { return a.readSkill(r) }

func (a *API) listSkillFiles(r request) (any, error) { return a.readSkill(r, "files") }

func (a *API) showSkillFile(r request) (any, error) {
	return a.readSkill(r, strings.Split("files/"+r.PathValue("path"), "/")...)
}

func (a *API) readSkill(r request, below ...string) (any, error) {
	return a.readNode(r, append([]string{"skills", r.PathValue("skill")}, below...), "skill_ref")
}
